#!/usr/bin/env bash
# Hold a run against a baseline; --help says more.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime compare "$@"
