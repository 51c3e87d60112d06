# Copy into .github/workflows/ of your vLLM fork, and change what is marked "Yours". It needs no GPU,
# no secret and no repository variable, which a pull request from a fork would not get.
name: vLLM conformance

on:
  pull_request:
  # Only a cache that was saved on this branch serves every pull request.
  push:
    branches: [main] # Yours.

permissions:
  contents: read

concurrency:
  group: vllm-conformance-${{ github.ref }}
  cancel-in-progress: true

env:
  # Yours: git+URL@COMMIT of vllm-conformance, or a wheel of it in your repository as change/PATH.
  # It is not on PyPI: never install it by name.
  SOURCE: ""

jobs:
  change:
    runs-on: ubuntu-latest # Yours: x86-64, with 15 GB of disk free.
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # sim searches the scheduler fastest. cpu also runs vLLM's model runner.
        backend: [sim, cpu]
    env:
      BACKEND: ${{ matrix.backend }}
      TRANSITIONS: ${{ matrix.backend == 'sim' && 100000 || 10000 }}
    steps:
      # The change itself and not its merge, so that annotations land on the diff's own lines.
      - name: Check out the change
        uses: actions/checkout@v5
        with:
          path: change
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 0 # Its tags give its version. With none, add --assume-version below.
          filter: tree:0
          persist-credentials: false

      - name: Find the commit that it started from, and its release
        id: base
        env:
          TARGET: ${{ github.event.pull_request.base.sha || 'HEAD^' }}
        run: |
          commit=$(git -C change merge-base HEAD "$TARGET")
          release=$(git -C change describe --tags --abbrev=0 --match 'v[0-9]*' || echo none)
          printf 'commit=%s\nrelease=%s\n' "$commit" "$release" >> "$GITHUB_OUTPUT"

      # A checkout of its own, since the first has no credentials left to fetch with.
      - name: Check out that commit
        uses: actions/checkout@v5
        with:
          path: base
          ref: ${{ steps.base.outputs.commit }}
          persist-credentials: false

      - uses: actions/setup-python@v6
        id: python
        with:
          python-version: "3.12"

      - name: Install vllm-conformance
        run: pip install "${SOURCE:?set SOURCE at the top of this workflow}"

      - name: Cache vLLM's environment
        uses: actions/cache@v4
        with:
          path: ~/.cache/vllm-conformance/envs
          key: vllm-conformance-${{ steps.python.outputs.python-version }}-${{ steps.base.outputs.release }}

      # Exit codes: 0 nothing introduced, 1 something is, 2 bad input, 3 no verdict.
      # If it names a private name that the change has renamed, add the --rename that it prints.
      - name: Search, and fail for what the base lacks
        id: search
        run: >-
          vllm-conformance fuzz --vllm change --baseline base --backend "$BACKEND"
          --transitions "$TRANSITIONS" --strict --out conformance

      # A fix is meant to change something, so a difference is shown and fails nothing.
      - name: Show what the change changes
        if: ${{ !cancelled() && steps.search.outcome != 'skipped' && matrix.backend == 'sim' }}
        run: |
          status=0
          vllm-conformance diff --vllm change --baseline base --backend sim \
            --transitions 20000 --out conformance/diff > diff.txt || status=$?
          cat diff.txt
          { printf '## What the change changes\n\n'; sed 's/^/    /' diff.txt; } >> "$GITHUB_STEP_SUMMARY"
          [ "$status" -le 1 ]

      - name: Show the summary
        if: ${{ !cancelled() }}
        run: |
          if [ -f conformance/summary.md ]; then
            cat conformance/summary.md >> "$GITHUB_STEP_SUMMARY"
          fi

      - name: Upload the reports and traces
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v5
        with:
          name: conformance-${{ matrix.backend }}-${{ github.run_attempt }}
          path: conformance
