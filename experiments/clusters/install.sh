#!/usr/bin/env bash
# Installs Python and the pinned libraries on a node. Each job uploads the project's code.
set -euo pipefail
cd ~/mcbert

uv_version=0.14.1
python_version=3.14

# uv's Python is the same on every node, as Ray requires, and has the headers that torch.compile needs.
if [[ "$(uv/uv --version 2> /dev/null) " != "uv $uv_version "* ]]; then
  curl -fsSL --retry 5 "https://astral.sh/uv/$uv_version/install.sh" | UV_UNMANAGED_INSTALL=$PWD/uv sh
fi
if [[ "$(venv/bin/python --version 2> /dev/null)" != "Python $python_version."* ]]; then
  uv/uv venv --clear --no-project --managed-python --python "$python_version" venv
fi
uv/uv pip install --python venv --compile-bytecode --constraints constraints.txt \
  --requirements pyproject.toml --extra transformers boto3

# `ray down` and `ray exec` need ray on the PATH.
path_line='export PATH="$PATH:$HOME/mcbert/venv/bin"'
grep -qsxF "$path_line" ~/.bashrc || printf '\n%s\n' "$path_line" >> ~/.bashrc
