#!/usr/bin/env bash
# Sourced by the other scripts.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# Make .venv if it is missing, and install again whenever pyproject.toml has changed or the folder has moved.
ensure_venv() {
    local extras=${1:-} stamp wanted
    # Only a small part of what is installed is ever imported, so Python compiles that on first use, and not pip.
    unset PYTHONDONTWRITEBYTECODE
    stamp=$venv/.installed${extras:+-$extras}
    wanted="$root $(cksum <"$root/pyproject.toml")"
    [[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
    if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
        echo "Installing into $venv; the first time takes a few minutes." >&2
        "$venv/bin/python" -m pip install --quiet --no-compile --editable "$root${extras:+[$extras]}" >&2
        echo "$wanted" >"$stamp"
    fi
}

# Replace this shell by vlm-grpo: the one on PATH, else the one in .venv.
exec_runtime() {
    local program
    for program in "$(command -v vlm-grpo || true)" "$venv/bin/vlm-grpo"; do
        [[ -x $program ]] && exec "$program" "$@"
    done
    printf 'vlm-grpo is not installed. Install it with: python3 -m pip install %q\n' "$root" >&2
    exit 3
}
