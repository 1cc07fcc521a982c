# The output of `convatlas init --install .`; a test checks that the two match.
# In the repository's settings, under Pages, set the source to "GitHub Actions".
# The site shows the images and their file names, and is public even if the repository is private.
name: Atlas

on:
  push:
    branches: [main, master]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: pages

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - name: Cache downloads and results between runs
        uses: actions/cache@v6
        with:
          path: |
            ~/.cache/convatlas
            ~/.cache/huggingface
            ~/.cache/pip
            ~/.keras
          key: convatlas-${{ github.sha }}
          restore-keys: convatlas-
      - run: |
          pip install .
      - run: convatlas build
      - uses: actions/upload-pages-artifact@v5
        with:
          path: atlas/site

  deploy:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v5
