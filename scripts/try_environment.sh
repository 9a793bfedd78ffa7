#!/usr/bin/env bash
# Play one episode with replies of your own, and no model. --help says more.
set -euo pipefail
# shellcheck source=scripts/_common.sh
source "$(dirname "$(realpath "$0")")/_common.sh"

exec_runtime play "$@"
