#!/usr/bin/env bash
# Make .venv if it is missing, then run the tests. --quick skips slow tests. Other arguments go to pytest.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

ensure_venv dev
cd "$root"
if [[ ${1:-} == --quick ]]; then
    set -- -m "not slow" "${@:2}"
fi
exec "$venv/bin/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
    --no-loadscope-reorder "$@"
