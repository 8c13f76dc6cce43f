name: Newest releases

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - name: Make room for the CUDA build of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-newest
