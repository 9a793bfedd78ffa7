#!/usr/bin/env bash
# The GPU tests, then workload G, in at most eight minutes and with one result file; --help says more.
# PYTHON names the interpreter. The default is python3 where wheels have been collected, and else that of .venv.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

if [[ -z ${PYTHON:-} && ! -d $root/.gpu-wheels && ! " $* " =~ \ (--collect|--wheels|--help|-h)[\ =] ]]; then
    # shellcheck source=scripts/_common.sh
    source "$root/scripts/_common.sh"
    ensure_venv dev,benchmark
    PYTHON=$venv/bin/python
fi
exec "${PYTHON:-python3}" "$root/tests/benchmarks/on_gpu.py" "$@"
