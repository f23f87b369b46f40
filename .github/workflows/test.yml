name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: Linux x86-64, runner: ubuntu-24.04, target: test }
          - { platform: Oldest torch, runner: ubuntu-24.04, target: test-oldest }
          - { platform: Newest torch, runner: ubuntu-24.04, target: test-newest }
          - { platform: Linux arm64, runner: ubuntu-24.04-arm, target: test }
          - { platform: macOS arm64, runner: macos-15, target: test }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Lists the skipped tests, since no runner has everything: root, Chromium and Triton.
      - run: make ${{ matrix.target }} PYTEST_ARGS=-rfEs
        env:
          PIP_NO_CACHE_DIR: "1" # torch's CUDA wheels would fill the disk twice over
      - run: make lint
        if: matrix.platform == 'Linux x86-64'
