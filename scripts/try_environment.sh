#!/usr/bin/env bash
# Run one episode with your own replies instead of a model's. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime play "$@"
