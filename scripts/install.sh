#!/bin/sh
# Install this checkout into .venv, with the Python of .python-version. uv downloads that Python if it is absent.
# Usage: sh scripts/install.sh [EXTRAS], such as `dev` or `gpu,ray`.
set -eu
cd "$(dirname "$0")/.."

if [ ! -x .uv/bin/uv ]; then
  python3 -m venv .uv
  .uv/bin/pip install --quiet uv
fi
[ -e .venv ] || .uv/bin/uv venv --seed .venv
.uv/bin/uv pip install --python .venv --compile-bytecode --editable ".${1:+[$1]}"
.venv/bin/python -m compileall -q avdetect tokenizers losses
