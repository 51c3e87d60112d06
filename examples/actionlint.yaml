# For actionlint, which knows only GitHub's own runner labels.
self-hosted-runner:
  labels: [gpu]
