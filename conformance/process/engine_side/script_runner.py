"""In the child: run a script as Python would, over the backend that has been loaded."""

import os
import runpy
import sys
import traceback
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from conformance.process.wire import CANNOT_TELL, FAILED


def run_script(path: str, output: str, engine_args: Mapping[str, object]) -> int:
    """Its exit status. What it prints goes straight to a file, which outlives a crash."""
    with open(output, "ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(  # type: ignore[union-attr]
                encoding="utf-8", errors="backslashreplace", line_buffering=True
            )
    vllm = import_module("vllm")
    for arguments_class in {vllm.EngineArgs, vllm.AsyncEngineArgs}:
        _supply(arguments_class, engine_args)
    sys.argv = [path]
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return FAILED
    except Exception as error:  # noqa: BLE001 - Python's own status, 1, would claim a violation
        traceback.print_exc()
        return FAILED if _is_own_assertion(error) else CANNOT_TELL
    finally:
        sys.stdout.flush()
    return 0


def _is_own_assertion(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, AssertionError) and frame.f_code.co_filename == sys.argv[0]


def _supply(arguments_class: type[Any], ours: Mapping[str, object]) -> None:
    """The script's own settings win, but for the model where another was asked for."""
    original = arguments_class.__init__
    model = {"model": ours["model"], "load_format": "auto"} if "model" in ours else {}
    model |= {name: ours[name] for name in model if name in ours}

    def __init__(self: object, *args: object, **given: object) -> None:
        original(self, *args[bool(model) :], **{**ours, **given, **model})

    arguments_class.__init__ = __init__
