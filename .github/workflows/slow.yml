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
