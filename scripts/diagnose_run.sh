#!/usr/bin/env bash
# Say whether a run is learning, or why it failed. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime diagnose "$@"
