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
