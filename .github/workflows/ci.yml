name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - name: Make room for the CUDA builds of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The Makefile takes the oldest stack's Python and torch from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
