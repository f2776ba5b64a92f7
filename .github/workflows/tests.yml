name: Tests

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
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # The XLA tests install a second torch, so they get a runner's disk to themselves.
        targets: [lint test-all, test-xla]
    container:
      image: python:3.11-bookworm
      # The tests of the guard and of several hosts make mounts and network namespaces.
      options: --privileged --shm-size=2g
    env:
      OMP_WAIT_POLICY: PASSIVE
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - name: Let git use a checkout that another user owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/system-packages
      - run: make ${{ matrix.targets }}
