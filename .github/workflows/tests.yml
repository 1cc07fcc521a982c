name: Tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0  # full history: a test rebuilds output of the first release
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - uses: actions/setup-node@v7
        with:
          node-version-file: package.json
      - uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface
          key: hub-models
      - name: Use the runner's Firefox and its driver
        run: echo "$GECKOWEBDRIVER" >> "$GITHUB_PATH"
      - run: make lint test test-slow test-install
