name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  all:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  core:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        pair:
          - { python: "3.10", torch: "torch==2.6.*" }
          - { python: "3.14", torch: "torch" }
    runs-on: ${{ matrix.os }}
    # Most tests start processes, which is slowest on Windows.
    timeout-minutes: ${{ matrix.os == 'windows-latest' && 120 || 60 }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.pair.python }}
      - run: python -m pip install "pip>=25.1"
      - run: python -m pip install "${{ matrix.pair.torch }}" ".[bench]" --group test-core
      - run: python -m pytest -q -n 2 --dist loadfile --ignore tests/ecosystem
