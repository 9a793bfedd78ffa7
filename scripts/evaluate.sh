#!/usr/bin/env bash
# Evaluate a model, a server or saved predictions. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime eval "$@"
