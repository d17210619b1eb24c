name: Slow checks

on:
  schedule:
    - cron: "0 3 * * 0"
  workflow_dispatch:

jobs:
  slow-check:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make slow-check

  compat-check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {target: compat-oldest, python: "3.10"}
          - {target: compat-newest, python: "3.14"}
          - {target: compat-runtimes, python: "3.10"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install uv
      - run: make ${{ matrix.target }} UV=uv
