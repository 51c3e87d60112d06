# Add these steps to your vLLM fork's pipeline, and change what is marked "Yours". They need no GPU
# and no secret. Buildkite fills in $NAME as it uploads a pipeline, and leaves $$NAME to the shell.
steps:
  - label: "vLLM conformance on {{matrix}}"
    if: build.pull_request.id != null
    # sim searches the scheduler fastest. cpu also runs vLLM's model runner.
    matrix: [sim, cpu]
    agents:
      queue: default # Yours: Linux on x86-64, with Python 3.11 or later and 15 GB of disk free.
    timeout_in_minutes: 60
    env:
      BACKEND: "{{matrix}}"
      # Yours: git+URL@COMMIT of vllm-conformance, or the path of a wheel of it.
      # It is not on PyPI: never install it by name.
      SOURCE: ""
      # Yours: a folder that outlasts the job, which keeps vLLM's environment.
      VLLM_CONFORMANCE_CACHE: /var/tmp/vllm-conformance
    artifact_paths: "conformance/**/*"
    command: |
      set -euo pipefail
      scratch=$$(mktemp -d)
      trap 'rm -rf "$$scratch"' EXIT
      python3 -m venv "$$scratch/venv"
      export PATH="$$scratch/venv/bin:$$PATH"
      pip install "$${SOURCE:?set SOURCE in this step}"

      # The tags give the tree's version. With none, add --assume-version below.
      git fetch --tags origin
      git fetch origin "$$BUILDKITE_PULL_REQUEST_BASE_BRANCH"
      mkdir "$$scratch/base"
      git archive "$$(git merge-base HEAD FETCH_HEAD)" vllm | tar -x -C "$$scratch/base"

      # Exit codes: 0 nothing introduced, 1 something is, 2 bad input, 3 no verdict.
      status=0
      transitions=100000
      if [ "$$BACKEND" = cpu ]; then transitions=10000; fi
      vllm-conformance fuzz --vllm . --baseline "$$scratch/base" --backend "$$BACKEND" \
        --transitions "$$transitions" --strict --out conformance || status=$$?
      if [ -f conformance/summary.md ]; then
        buildkite-agent annotate --context "conformance-$$BACKEND" < conformance/summary.md
      fi

      # A fix is meant to change something, so a difference is shown and fails nothing.
      if [ "$$BACKEND" = sim ]; then
        vllm-conformance diff --vllm . --baseline "$$scratch/base" --backend sim \
          --transitions 20000 --out conformance/diff || [ $$? -eq 1 ]
      fi
      exit "$$status"
