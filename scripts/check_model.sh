#!/usr/bin/env bash
# Check a family's adapter against the model's own forward pass; --help says more.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime contract "$@"
