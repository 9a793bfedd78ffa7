#!/usr/bin/env bash
# Write one HTML page about a run. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime report "$@"
