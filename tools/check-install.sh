#!/usr/bin/env bash
# Install the project in a clean environment outside the checkout, and run the demo there.
# Usage: tools/check-install.sh [wheel] [sdist] [git]     The default is all three.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
[ $# -gt 0 ] || set -- wheel sdist git

bash tools/setup.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
.venv/bin/python -m build --outdir "$work" >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
cp -r examples "$work"
cd "$work"

for form in "$@"; do
  case $form in
    wheel) source=$(echo ./*.whl) ;;
    sdist) source=$(echo ./*.tar.gz) ;;
    git) source=git+file://$root ;;
    *) echo "Unknown form $form. The forms are wheel, sdist and git." >&2 && exit 2 ;;
  esac
  "$root/.venv/bin/python" -m venv "$form"
  "$form/bin/pip" install --quiet --no-compile --constraint "$root/constraints.txt" numpy "$source"
  export SOT_CACHE_DIR=$work/$form/cache
  "$form/bin/python" examples/demo.py --offline | tee output
  grep -Eq "[1-9][0-9]* host graph replays" output
  # The replay was native only if the runtime was built from the installed sources.
  ls "$SOT_CACHE_DIR"/runtime-*.so >/dev/null
  "$form/bin/dy2st" explain --html page.html examples/demo.py --offline >/dev/null
  rm -rf "$form"
  echo "The $form works."
done
