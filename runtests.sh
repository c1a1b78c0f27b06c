#!/usr/bin/env bash
# Sets up an environment and runs ruff, mypy, import-linter and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
source scripts/environment.sh

enter_environment test,rtx # TensorRT-RTX builds plans without a GPU
python -m ruff check
python -m ruff format --check
python -m mypy
lint-imports --no-cache
python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
