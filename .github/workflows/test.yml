name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        target: [test]
        include:
          - { python: "3.11", target: test-oldest }
          - { python: "3.12", target: test-install }
          - { python: "3.11", target: test-pytorch }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      # The runner has Chrome, Firefox and g++. The views are laid out for these fonts.
      - run: sudo apt-get update && sudo apt-get install --yes fonts-dejavu-core fonts-liberation
      - if: matrix.target == 'test-pytorch' # PyPI's PyTorch is a CUDA build of several GB
        run: echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >> "$GITHUB_ENV"
      - run: make ${{ matrix.target }}

  # As a user installs it, from wheels alone. The Makefile does not know Windows' paths.
  other-systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, macos-15-intel, windows-latest]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: >-
          python -m pip install --only-binary :all: --constraint requirements.txt
          ".[course]" hypothesis nbval pytest
      - run: nbtensor doctor
      - run: >-
          python -m pytest -m "not pytorch" tests/core tests/ops tests/graph tests/transforms
          tests/debug tests/nn tests/static tests/compiler/test_jit.py tests/training/test_fit.py
          tests/data/tables
