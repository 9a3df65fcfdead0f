#!/usr/bin/env bash
# Run the tests on another Python and torch, which micromamba installs from conda-forge.
# Usage: tools/test-on.sh PYTHON_VERSION TORCH_VERSION [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."

if [ $# -lt 2 ]; then
  echo "Usage: $0 PYTHON_VERSION TORCH_VERSION [pytest arguments]" >&2
  exit 2
fi
python=$1 torch=$2
shift 2
env=$PWD/.venv-$python-torch$torch

if [ ! -x "$env/bin/python" ]; then
  command -v micromamba >/dev/null || { echo "$0 needs micromamba on PATH." >&2; exit 1; }
  micromamba create --quiet --yes --prefix "$env" --override-channels --channel conda-forge \
    "python=$python" "pytorch-cpu=$torch" numpy pip
fi
"$env/bin/python" -m pip install --quiet --root-user-action ignore --editable '.[test]'
unset PYTHONDONTWRITEBYTECODE
exec "$env/bin/python" -m pytest -q -n auto "$@"
