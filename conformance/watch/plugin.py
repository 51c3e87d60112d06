"""What vLLM and pytest load wherever we are installed. Unless asked to watch, it does nothing."""

import os
import sys

from conformance.watch import FOLDER_VARIABLE


def register() -> None:
    if not os.environ.get(FOLDER_VARIABLE):
        return
    try:
        from conformance.watch.attach import attach
    except Exception as error:  # noqa: BLE001 - as under an older Python. The server goes on
        print(f"vllm-conformance cannot watch this process: {error!r}", file=sys.stderr)
    else:
        attach()


def pytest_runtest_setup() -> None:
    """A test may build a scheduler with no engine, and then vLLM loads no plugin."""
    if "vllm" in sys.modules:
        register()
