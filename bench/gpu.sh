#!/usr/bin/env bash
# The acceptance run of the whole system on one GPU. It needs no network.
# docs/benchmarks.md describes it.
#
#     bench/gpu.sh [WHEELS] [PART...] [--out FOLDER] [--rehearse]
#
# WHEELS is a folder of wheels for whatever this Python lacks. They go under build/, not into it.
set -euo pipefail
python=${PYTHON:-python3}
repo=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH="$repo:$repo/build/gpu-packages${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

if compgen -G "${1:-/none}/*.whl" >/dev/null; then
  "$python" -m pip install --quiet --no-index --no-deps --no-compile --upgrade \
    --target "$repo/build/gpu-packages" "$1"/*.whl
  shift
fi
exec "$python" "$repo/bench/gpu.py" "$@"
