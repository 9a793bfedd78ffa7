#!/usr/bin/env bash
# Check the settings and data, and print the training command. --execute runs it. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime launch "$@"
