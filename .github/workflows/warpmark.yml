# Needs a runner with the label `gpu`, and on it git, make and Python 3.11 or later.
name: warpmark

on:
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  gate:
    # Code from a fork must never reach the runner.
    if: github.event_name == 'pull_request' && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 0
          persist-credentials: false
      - name: Install, with PyTorch for its series
        run: |
          make install
          .venv/bin/pip install --quiet --constraint constraints.txt --editable '.[torch]'
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Compare with the merge base
        env:
          TARGET: ${{ github.event.pull_request.base.sha }}
        run: warpmark check --measure "$(git merge-base "$TARGET" HEAD)" HEAD --markdown "$GITHUB_STEP_SUMMARY"

  history:
    if: github.event_name != 'pull_request' && !github.event.repository.fork
    runs-on: [self-hosted, gpu]
    timeout-minutes: 120
    concurrency: warpmark-history
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - name: Install, with PyTorch for its series
        run: |
          make install
          .venv/bin/pip install --quiet --constraint constraints.txt --editable '.[torch]'
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Measure those of the kernels' last ten commits that have no results
        run: warpmark history --require-gpu 'HEAD --max-count=10 -- src/warpmark'
      - name: Commit the results, failed series included
        if: ${{ !cancelled() }}
        run: |
          git config user.name 'github-actions[bot]'
          git config user.email '41898282+github-actions[bot]@users.noreply.github.com'
          git add results
          git diff --cached --quiet || { git commit -m 'Record results' && git pull --rebase && git push; }
      - name: Check them
        if: ${{ !cancelled() }}
        run: warpmark check --markdown "$GITHUB_STEP_SUMMARY" || test $? -eq 2
