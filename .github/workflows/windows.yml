# NOT YET RUN on GitHub, nor on Windows itself. `make lint-workflows` has checked this file.
name: Windows

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    runs-on: windows-2025
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      # Windows has no make. PYTHONUTF8 stays unset, since it would hide faults that users meet.
      - run: python -m pip install --constraint constraints.txt --editable ".[cross,dev]"
      - run: python -m pytest -n 2 -m "not system"
      - name: Describe the machine
        if: ${{ !cancelled() }}
        run: python -m strop doctor
      - name: Test the README's commands, Ctrl-C and killed tuners
        if: ${{ !cancelled() }}
        run: python -m pytest -m wine # the mark names these tests, and they need no Wine here
      - name: Test the commands, tuning and DLLs
        if: ${{ !cancelled() }}
        run: >-
          python -m pytest -n 2 -m "system and not soak and not wine"
          tests/cli tests/export/test_windows.py tests/ort tests/report tests/runtime tests/tuning
