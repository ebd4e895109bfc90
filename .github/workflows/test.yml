# actionlint accepts this workflow, but it has never run on GitHub. The scripts that it calls have
# run only on x86 Linux.
name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
        torch: [2.9.1, 2.13.0, 2.16.0]
    runs-on: ${{ matrix.os }}
    env:
      TORCH_VERSION: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: scripts/test.sh --numprocesses auto

  native:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      - if: runner.os == 'Linux'
        run: sudo scripts/test_isas.sh install && scripts/test_isas.sh gcc others
      - run: scripts/test_isas.sh clang

  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: sudo scripts/test_isas.sh install && scripts/lint.sh

  # A wheel serves Python 3.10 and later, but only the torch that it was built for.
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15]
        torch: [2.9.1, 2.10.0, 2.11.0, 2.12.1, 2.13.0, 2.14.1, 2.15.0, 2.16.0]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install "torch==${{ matrix.torch }}"
      - run: pip wheel --no-deps --wheel-dir dist .
      - run: pip install ./*.whl && fakelowp demo
        working-directory: dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-torch-${{ matrix.torch }}-${{ matrix.os }}
          path: dist/*.whl
