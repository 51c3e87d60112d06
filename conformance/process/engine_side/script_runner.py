"""In the child: run a script as Python would, over the backend that has been loaded."""

import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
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
        defined = runpy.run_path(path, run_name="__main__")
        if Path(path).name.startswith("test_"):
            return _run_tests(defined)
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


def _run_tests(defined: Mapping[str, Any]) -> int:
    """As pytest would, for tests that take no fixture but `tmp_path`."""
    named = (value for name, value in defined.items() if name.startswith("test_"))
    if not (tests := list(filter(inspect.isfunction, named))):
        print("CANNOT TELL: the file is named as a test, and has no top-level test function")
        return CANNOT_TELL
    for test in tests:
        try:
            with TemporaryDirectory() as folder:
                test(**dict.fromkeys(inspect.signature(test).parameters, Path(folder)))
        except Exception as error:
            frame = _raised_in(error)
            is_vllms = frame.f_globals["__name__"].startswith("vllm.")
            if not (is_vllms or _is_own_assertion(error)):
                raise
            traceback.print_exc()
            raised = f"{type(error).__name__} in {frame.f_code.co_name}: " * is_vllms
            print(f"FAIL: {raised}{error}".partition("\n")[0])
            return FAILED
    return 0


def _raised_in(error: Exception) -> FrameType:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame


def _is_own_assertion(error: Exception) -> bool:
    is_own = _raised_in(error).f_code.co_filename == sys.argv[0]
    return is_own and isinstance(error, AssertionError)


def _supply(arguments_class: type[Any], ours: Mapping[str, object]) -> None:
    """The script's own settings win, but for the model where another was asked for."""
    original = arguments_class.__init__
    model = {"model": ours["model"], "load_format": "auto"} if "model" in ours else {}
    model |= {name: ours[name] for name in model if name in ours}

    def is_serving() -> bool:
        return sys.argv[:2] == ["vllm", "serve"]

    def __init__(self: object, *args: object, **given: object) -> None:
        # `vllm serve` gives every argument, and so would take the backend's away.
        own = {name: given[name] for name in given if name not in ours or not is_serving()}
        original(self, *args[bool(model) :], **{**ours, **own, **model})

    arguments_class.__init__ = __init__
