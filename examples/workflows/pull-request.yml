# Copy into .github/workflows/ of your vLLM fork, and change what is marked "Yours". It needs no GPU,
# and builds nothing. Set the repository variable CONFORMANCE_SOURCE to git+URL@COMMIT of
# vllm-conformance. It is not on PyPI: never install it by name.
name: vLLM conformance

on: pull_request

permissions:
  contents: read

concurrency:
  group: vllm-conformance-${{ github.ref }}
  cancel-in-progress: true

jobs:
  change:
    runs-on: ubuntu-latest # Yours: x86-64, with 15 GB of disk free.
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # sim searches the scheduler fastest. cpu also runs vLLM's model runner.
        backend: [sim, cpu]
    steps:
      - name: Check out the change, merged into its base
        uses: actions/checkout@v5
        with:
          path: change
          fetch-depth: 0 # Its tags give its version. With none, add --assume-version below.
          filter: blob:none
          persist-credentials: false

      - name: Check out the base
        run: git -C change worktree add --detach ../base HEAD^1

      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      - name: Install vllm-conformance
        env:
          SOURCE: ${{ vars.CONFORMANCE_SOURCE }}
        run: pip install "${SOURCE:?set the repository variable CONFORMANCE_SOURCE}"

      # Exit codes: 0 nothing introduced, 1 something is, 2 bad input, 3 no verdict.
      # If it names a private name that the change has renamed, add the --rename that it prints.
      - name: Search, and fail for what the base lacks
        env:
          BACKEND: ${{ matrix.backend }}
          TRANSITIONS: ${{ matrix.backend == 'sim' && 100000 || 10000 }}
        run: >-
          vllm-conformance fuzz --vllm change --baseline base --backend "$BACKEND"
          --transitions "$TRANSITIONS" --strict --out conformance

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
