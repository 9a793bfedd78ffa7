#!/usr/bin/env bash
# Write Geometry3K as train, val and test.parquet for its environment. See --help.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime prepare geometry3k "$@"
