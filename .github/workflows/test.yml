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
        python: ["3.11", "3.12", "3.13"]
        target: [test]
        include:
          - { python: "3.11", target: test-oldest }
          - { python: "3.12", target: test-install }
          - { python: "3.11", target: test-pytorch }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # The runner has Chrome and g++. The views are laid out for these fonts.
      - run: sudo apt-get update && sudo apt-get install --yes fonts-dejavu-core fonts-liberation
      - if: matrix.target == 'test-pytorch' # PyPI's PyTorch is a CUDA build of several GB
        run: echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >> "$GITHUB_ENV"
      - run: make ${{ matrix.target }}
