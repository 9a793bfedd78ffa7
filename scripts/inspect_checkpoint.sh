#!/usr/bin/env bash
# Show a checkpoint's kind, step and missing files. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime checkpoint inspect "$@"
