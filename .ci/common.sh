# Sourced by the scripts beside it.
set -euo pipefail
cd "$(dirname "$0")/.."
export XPU_LLM_WERROR=ON
step() { printf '\n== %s (at %d s)\n' "$1" "$SECONDS"; }
run() { python3 scripts/run.py "$@"; }
