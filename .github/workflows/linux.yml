# NOT YET RUN on GitHub. `make lint-workflows` has checked this file.
name: Linux on x86-64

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
  all-checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The script installs Debian's packages. Ubuntu has Chromium only as a snap.
    container:
      image: debian:12
      options: --init --shm-size 2g # the tests of killed processes need an init that collects orphans
    env:
      LANG: C.UTF-8
      # Set this variable of the repository to PyTorch's index for processors. The build with CUDA may fill the disk.
      PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
    steps:
      - name: Install what a developer's machine has
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends bzip2 ca-certificates git make procps python3 python3-venv
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Let Git read a checkout that another user owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
