"""Choose a vLLM release or source tree, install its environment, and bisect over releases."""
