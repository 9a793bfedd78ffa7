#!/usr/bin/env bash
# Compare a run with a baseline. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime compare "$@"
