name: Newest upstream tag

on:
  schedule:
    - cron: "17 4 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  GITHUB_TOKEN: ${{ github.token }}

jobs:
  try:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Merge, compile and test
        id: rebase
        run: python bootstrap.py rebase --onto latest --dry-run
      - name: Find the first tag that breaks
        if: failure() && steps.rebase.outcome == 'failure'
        run: python bootstrap.py rebase --bisect
