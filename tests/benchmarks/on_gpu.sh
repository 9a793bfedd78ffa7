#!/usr/bin/env bash
# The GPU tests, then workload G against TRL. It downloads no model. Arguments go to against_trl.py.
# PYTHON names an interpreter that has the dependencies, pytest, hypothesis and trl; the default is that of .venv.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ -z ${PYTHON:-} ]]; then
    # shellcheck source=scripts/_common.sh
    source scripts/_common.sh
    ensure_venv dev,benchmark
    PYTHON=$venv/bin/python
fi
export HF_HUB_OFFLINE=1 PYTHONPATH=$PWD/runtime${PYTHONPATH:+:$PYTHONPATH}
if ! "$PYTHON" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "torch finds no CUDA GPU here. scripts/env_check.py says why." >&2
    exit 3
fi
mapfile -t files < <(grep -rl --include='test_*.py' 'mark\.gpu' tests)
status=0
"$PYTHON" -m pytest -m gpu "${files[@]}" >&2 || status=1
"$PYTHON" tests/benchmarks/against_trl.py G "$@" || status=1
exit "$status"
