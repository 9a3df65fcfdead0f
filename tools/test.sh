#!/usr/bin/env bash
# Set up, then run the tests on every core. The arguments go to pytest. With none, the slow
# multi-process tests in tests/distributed are left out.
set -euo pipefail
cd "$(dirname "$0")/.."
bash tools/setup.sh
unset PYTHONDONTWRITEBYTECODE  # The tests start many processes, and each imports the package.
exec .venv/bin/python -m pytest -q -n auto "${@:---ignore=tests/distributed}"
