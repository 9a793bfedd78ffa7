#!/usr/bin/env bash
# Check a model and print its server command. --execute runs it. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime serve "$@"
