#!/usr/bin/env bash
# Write Geometry3K as train, val and test.parquet for its environment. --help says more.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime prepare geometry3k "$@"
