# This workflow has not been run on GitHub yet. The scripts that it calls have, on x86 Linux.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test.sh
      - if: runner.os == 'Linux'
        run: sudo scripts/test_isas.sh install && scripts/test_isas.sh
      - if: matrix.os == 'ubuntu-24.04'
        run: scripts/lint.sh
      - if: runner.os == 'macOS'
        run: scripts/test_isas.sh clang
