name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2022]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      CCACHE_DIR: ${{ github.workspace }}/.work/ccache
      # The Windows job runs these tests on the real thing.
      PYTEST_ADDOPTS: --ignore tests/windows/test_under_wine.py
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install the tools that some tests need
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends ccache clang-format-19 g++-mingw-w64-x86-64-posix wine wine64
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$HOME/go/bin" >> "$GITHUB_PATH"
      - name: Install ccache
        if: runner.os == 'Windows'
        run: choco install ccache --no-progress
      - uses: actions/cache@v6
        with:
          path: ${{ env.CCACHE_DIR }}
          key: ccache-${{ matrix.os }}-${{ hashFiles('fork.toml', 'patches/*') }}
          restore-keys: ccache-${{ matrix.os }}-
      - run: python bootstrap.py test
      - name: Keep the logs
        if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: logs-${{ matrix.os }}
          path: .work/logs
          include-hidden-files: true

  # The job above builds the pin. This one builds and smoke-tests the newest commit that the release promises.
  tested:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2022]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: python bootstrap.py rebase --onto tested build --profile cpu
        env:
          GITHUB_TOKEN: ${{ github.token }}
      - name: Keep the logs
        if: failure()
        uses: actions/upload-artifact@v7
        with:
          name: logs-tested-${{ matrix.os }}
          path: |
            .work/logs
            .work/rebase/logs
          include-hidden-files: true
