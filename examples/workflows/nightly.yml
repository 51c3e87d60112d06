# Copy into .github/workflows/ of your vLLM fork or plugin, and change what is marked "Yours".
# Set the repository variable CONFORMANCE_SOURCE to a checkout of vllm-conformance on the runner,
# or to git+URL@COMMIT. It is not on PyPI: never install it by name.
name: vLLM conformance, nightly

on:
  schedule:
    - cron: "17 21 * * *" # Yours, in UTC.
  workflow_dispatch:

permissions:
  contents: read

# Each run goes on from the folder that the one before it saved, so they take turns.
concurrency:
  group: vllm-conformance-nightly
  cancel-in-progress: false

env:
  OUT: conformance-nightly
  KNOWN: .github/vllm-known-findings.toml # Yours: commit this file.

jobs:
  fuzz:
    runs-on: [self-hosted, linux, gpu] # Yours.
    # Longer than the search's own limit, so that the steps after it always have their time.
    timeout-minutes: 720
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install the vLLM under test
        timeout-minutes: 120
        run: | # Yours: any Python from 3.11 on, and however you build vLLM.
          python3 -m venv --clear "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          "$RUNNER_TEMP/venv/bin/pip" install .

      - name: Install vllm-conformance beside it
        env:
          SOURCE: ${{ vars.CONFORMANCE_SOURCE }}
        run: pip install "${SOURCE:?set the repository variable CONFORMANCE_SOURCE}"

      - name: Restore the campaign's folder
        id: restore
        uses: actions/cache/restore@v4
        with:
          path: ${{ env.OUT }}
          # A cache cannot be overwritten: each run saves its own, and restores the latest.
          key: vllm-conformance-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: vllm-conformance-

      # Exit codes: 0 nothing new, 1 a new finding, 2 bad input, 3 no verdict.
      - name: Search, with one shard for each GPU
        id: search
        timeout-minutes: 570 # Start-up and shrinking come on top of --time.
        # For a fork, add --assume-version with the release that it is based on.
        run: |
          # If this run writes no reports, last night's must not pass for them.
          rm -f "$OUT/summary.md" "$OUT/report.html" "$OUT/junit.xml" "$OUT/result.json"
          # With exec, a cancellation's signals reach the campaign, which stops cleanly.
          # With --backend gpu, a broken driver is an error, and not a night on the CPU.
          exec vllm-conformance fuzz --time 8h --backend gpu --out "$OUT" --known "$KNOWN"

      - name: Save the campaign's folder
        if: always() && steps.restore.outcome == 'success'
        uses: actions/cache/save@v4
        with:
          path: ${{ env.OUT }}
          key: ${{ steps.restore.outputs.cache-primary-key }}

      - name: Show the summary
        if: always() && steps.search.outcome != 'skipped'
        run: |
          if [ -f "$OUT/summary.md" ]; then
            cat "$OUT/summary.md"
          else
            echo "The search ended before it wrote a report. See its log."
          fi >> "$GITHUB_STEP_SUMMARY"

      - name: Upload the reports and traces
        if: always() && steps.search.outcome != 'skipped'
        uses: actions/upload-artifact@v5
        with:
          # Unpacked into a folder of this name, the reports' replay commands work as they stand.
          name: ${{ env.OUT }}
          overwrite: true
          path: |
            ${{ env.OUT }}/report.html
            ${{ env.OUT }}/summary.md
            ${{ env.OUT }}/junit.xml
            ${{ env.OUT }}/result.json
            ${{ env.OUT }}/campaign.json
            ${{ env.OUT }}/*.toml

  # For those who keep vllm-conformance itself in order: set CONFORMANCE_REPOSITORY to its
  # OWNER/NAME. This needs no GPU.
  harness:
    if: vars.CONFORMANCE_REPOSITORY != ''
    runs-on: [self-hosted, linux] # Yours: x86-64, with Python 3.11 and 60 GB of disk free.
    timeout-minutes: 720
    steps:
      - uses: actions/checkout@v5
        with:
          repository: ${{ vars.CONFORMANCE_REPOSITORY }}
          persist-credentials: false

      - name: Install tox
        id: install
        run: |
          python3.11 -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install '.[dev]'
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          # Caches of this job's own, which it can empty.
          echo "VLLM_CONFORMANCE_CACHE=$RUNNER_TEMP/environments" >> "$GITHUB_ENV"
          echo "UV_CACHE_DIR=$RUNNER_TEMP/downloads" >> "$GITHUB_ENV"

      - name: Run the long searches, and the tests on releases before 0.36.0
        run: tox -e nightly

      - name: Run the suite on every supported release
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          status=0
          for release in $(tox list -m sweep --no-desc); do
            # All the environments together would fill the disk.
            vllm-conformance envs prune
            uv cache clean
            tox -e "$release" || status=1
          done
          exit "$status"
