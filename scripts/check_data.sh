#!/usr/bin/env bash
# Check rows, images, labels and reward files, with no model. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime check --data_only "$@"
