name: CI

on:
  push:
  # A new release of JAX or torch can break a commit that passed.
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - name: Make room for several builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /usr/local/.ghcup
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/jaxtorch_prim/ci/state
            ~/.cache/huggingface
          key: ci-${{ github.run_id }}
          restore-keys: ci-
      - run: bash .ci/run

  arm:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      JAXTORCH_PRIM_WERROR: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install the OpenMP that Inductor needs
        if: runner.os == 'macOS'
        run: brew install libomp
      - name: Build
        run: python -m pip install --editable '.[demo]' pytest
      - name: Self-check
        run: python -m jaxtorch_prim
      - name: Quick tests
        run: python -m pytest -q @.ci/arm-tests
