# Copy into .github/workflows/ of your vLLM fork or plugin, and change what is marked "Yours".
# Set the repository variable CONFORMANCE_SOURCE to a checkout of vllm-conformance on the runner,
# or to git+URL@COMMIT. It is not on PyPI: never install it by name.
name: vLLM conformance

on: pull_request

permissions:
  contents: read

concurrency:
  group: vllm-conformance-${{ github.ref }}
  cancel-in-progress: true

jobs:
  suite:
    # A pull request from a fork would run a stranger's code on your machine. As it can edit this
    # file too, also require approval for outside contributors in the repository's settings.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: [self-hosted, linux, gpu] # Yours. With no GPU, give pytest --vllm-backend cpu.
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install the vLLM under test
        run: | # Yours: any Python from 3.11 on, and however you build vLLM.
          python3 -m venv --clear "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
          "$RUNNER_TEMP/venv/bin/pip" install .

      - name: Install vllm-conformance beside it
        env:
          SOURCE: ${{ vars.CONFORMANCE_SOURCE }}
        run: pip install "${SOURCE:?set the repository variable CONFORMANCE_SOURCE}"

      - name: Run the suite
        # Not in the checkout, whose vllm/ folder and pytest settings would be picked up.
        working-directory: ${{ runner.temp }}
        # For a fork, add --vllm-assume-version with the release that it is based on.
        run: >-
          pytest --pyargs conformance.suite -n auto
          --vllm-out conformance --junitxml conformance/junit.xml

      - name: Upload the traces and the JUnit file
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v5
        with:
          name: conformance-${{ github.run_attempt }}
          path: ${{ runner.temp }}/conformance
