#!/usr/bin/env bash
# Estimate whether a run fits your GPUs, and print the fastest settings that fit. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime plan "$@"
