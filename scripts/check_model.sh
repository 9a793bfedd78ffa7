#!/usr/bin/env bash
# Check a model family's class against the model's own forward pass. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime contract "$@"
