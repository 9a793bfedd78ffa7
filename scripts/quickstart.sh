#!/usr/bin/env bash
# Make .venv if it is missing, then run the demo. Arguments go to `vlm-grpo demo`.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

ensure_venv
exec "$venv/bin/vlm-grpo" demo "$@"
