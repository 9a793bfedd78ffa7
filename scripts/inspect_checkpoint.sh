#!/usr/bin/env bash
# Name a checkpoint's kind, step and missing files; --help says more.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime checkpoint inspect "$@"
