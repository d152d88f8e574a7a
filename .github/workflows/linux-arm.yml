# NOT YET RUN on GitHub, nor on any such machine. `make lint-workflows` has checked this file.
name: Linux on Arm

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
    runs-on: ubuntu-24.04-arm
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
      - run: make test
      - name: Describe the machine
        if: ${{ !cancelled() }}
        run: .venv/bin/python -m strop doctor
      - name: Test the commands, the stored files and C libraries
        if: ${{ !cancelled() }}
        run: >-
          .venv/bin/python -m pytest -n 2 -m "system and not soak"
          tests/cli tests/compatibility tests/export tests/runtime tests/templates
      - if: ${{ !cancelled() }}
        run: make conformance
      - name: Tune a model, and time it beside ONNX Runtime
        if: ${{ !cancelled() }}
        run: make demo TIME=20
