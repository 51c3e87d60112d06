"""The variables that a server runs with, which other engines of the process must not inherit."""

import os

_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    # A trace may hold a render for as long as it likes.
    "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT": "0",
}


def enter() -> None:
    os.environ.update(_VARIABLES)


def leave() -> None:
    for name in _VARIABLES:
        os.environ.pop(name, None)
