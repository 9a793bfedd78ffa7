#!/usr/bin/env bash
# Sourced by the other scripts.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# Check the version before creating .venv. A .venv with an older Python would remain and break every later install.
require_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' && return
    echo "vlm-grpo needs Python 3.11 or later, and $1 is not. Set PYTHON to a newer one, as in PYTHON=python3.12." >&2
    exit 3
}

# Make .venv if it is missing, and install again whenever pyproject.toml has changed or the folder has moved.
ensure_venv() {
    local extras=${1:-} stamp wanted
    # Let Python compile modules on first use instead of pip, because few of the installed modules are ever
    # imported.
    unset PYTHONDONTWRITEBYTECODE
    stamp=$venv/.installed${extras:+-$extras}
    wanted="$root $(cksum <"$root/pyproject.toml")"
    if [[ ! -x $venv/bin/python ]]; then
        require_python "${PYTHON:-python3}"
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
        echo "Installing into $venv; the first time takes a few minutes." >&2
        "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root${extras:+[$extras]}" >&2
        echo "$wanted" >"$stamp"
    fi
}

# Replace this shell with vlm-grpo. Use the vlm-grpo on PATH if there is one, and otherwise the one in .venv.
exec_runtime() {
    local program
    for program in "$(command -v vlm-grpo || true)" "$venv/bin/vlm-grpo"; do
        [[ -x $program ]] && exec "$program" "$@"
    done
    printf 'vlm-grpo is not installed. Install it with: python3 -m pip install %q\n' "$root" >&2
    exit 3
}
