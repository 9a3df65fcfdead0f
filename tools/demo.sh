#!/usr/bin/env bash
# Set up, then run the demo. The arguments go to examples/demo.py.
set -euo pipefail
cd "$(dirname "$0")/.."
bash tools/setup.sh
exec .venv/bin/python examples/demo.py "$@"
