#!/usr/bin/env bash
# Try the Python API on the CPU, with a random model and no download. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime skill smoke "$@"
