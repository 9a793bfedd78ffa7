#!/usr/bin/env bash
# Make a verified Hugging Face folder from a checkpoint. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime checkpoint export "$@"
