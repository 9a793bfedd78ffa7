#!/usr/bin/env bash
# Make the environment in which the tests run vLLM on the CPU: .venv-vllm, or the folder in VLM_GRPO_VLLM_ENV.
# Usage: make_env.sh PYTHON, the interpreter of the main environment, whose packages (torch above all) it borrows.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
main=${1:?Name the interpreter of the main environment, such as .venv/bin/python}
target=${VLM_GRPO_VLLM_ENV:-$here/../../.venv-vllm}
version=0.35.0  # the plugin replaces private parts of exactly this release
# What only a GPU needs, and the pins on torch, which would install a second copy.
left_out='torch|nvidia-|PyNvVideoCodec|flashinfer|tilelang|fastsafetensors|instanttensor|quack-|tokenspeed-|humming-'

packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
install() { "$target/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts "$@" >&2; }

if ! "$main" -c 'import platform, sys; sys.exit(sys.version_info < (3, 11) or platform.system() != "Linux")'; then
    echo "vLLM $version needs Linux and Python 3.11 or newer, so its tests will be skipped." >&2
    exit 0
fi
borrowed=$(packages_of "$main")
wanted="$here $borrowed $(cksum <"$0")"
[[ -f $target/.installed && $(<"$target/.installed") == "$wanted" ]] && exit 0

echo "Installing vLLM $version into $target." >&2
"$main" -m venv --without-pip "$target"
packages=$(packages_of "$target/bin/python")
"$main" -c 'import sys; print(f"import site; site.addsitedir({sys.argv[1]!r})")' "$borrowed" >"$packages/main.pth"
install --no-deps "vllm==$version"
sed -n 's/^Requires-Dist: //p' "$packages/vllm-$version.dist-info/METADATA" |
    grep -Ev "^($left_out)|extra ==" >"$target/requirements.txt"
install --requirement "$target/requirements.txt"
install --no-deps --no-build-isolation --editable "$here"
echo "$wanted" >"$target/.installed"
