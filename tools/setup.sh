#!/usr/bin/env bash
# Create .venv and install the project into it, unless that is done already.
# PYTHON chooses the interpreter of a new environment.
set -euo pipefail
cd "$(dirname "$0")/.."

wanted=$(pwd | cat - pyproject.toml constraints.txt | cksum)
if [ "$(cat .venv/installed 2>/dev/null)" = "$wanted" ]; then
  exit 0
fi
if [ ! -x .venv/bin/pip ]; then
  "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "dy2st needs Python 3.11 or newer. Name one in PYTHON." >&2
    exit 1
  }
  "${PYTHON:-python3}" -m venv .venv
fi
echo "Installing dy2st and its dependencies into .venv" >&2
.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[test,examples,lint]'
echo "$wanted" >.venv/installed
