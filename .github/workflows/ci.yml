name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  cuda:
    # A runner of one's own must not run a stranger's pull request. Without one, the job would wait for ever.
    if: vars.CUDA_RUNNER != '' && github.event_name != 'pull_request'
    runs-on: ${{ vars.CUDA_RUNNER }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run cuda

  mps:
    runs-on: ${{ vars.MPS_RUNNER || 'macos-latest' }}
    if: vars.MPS_RUNNER == '' || github.event_name != 'pull_request'
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run mps
