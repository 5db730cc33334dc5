name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        targets:
          - lint cross
          - test race test-arm64
          - test-procs test-newest test-compat
          - test-integration soak DURATION=30s
          - test-kernel test-kernel-siw
    # The guests boot Debian's kernel, and integration/ makes network namespaces.
    container:
      image: golang:1.26-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # test-compat builds the releases from history
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/setup
      - run: make ${{ matrix.targets }}

  dist:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    container:
      image: golang:1.26-bookworm
      options: --init
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the version comes from the tags
      - run: git config --global --add safe.directory '*'
      - run: .ci/setup dist
      - run: make lint-scripts test-dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
