"""The `vllm-conformance` command. Only the parser loads before a command is chosen."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from io import StringIO

from conformance.cli.parser import parse

FOUND, BAD_INPUT, NO_ENGINE, INTERRUPTED = 1, 2, 3, 130
_GIT_SKIPS = 125


def main(argv: Sequence[str] | None = None) -> int:
    has_output = sys.stdout is not None
    _fill_closed_streams()
    words = sys.argv[1:] if argv is None else argv
    status = _run(words, has_output)
    return _GIT_SKIPS if "--git-bisect" in words and status in (BAD_INPUT, NO_ENGINE) else status


def _fill_closed_streams() -> None:
    """Point closed standard streams at /dev/null, or the next file opened would take one over."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode))


def _run(words: Sequence[str], has_output: bool) -> int:
    # argparse would swallow a failure to write.
    help_text, error_text, status = StringIO(), StringIO(), 0
    try:
        with redirect_stdout(help_text), redirect_stderr(error_text):
            options = parse(words)
    except SystemExit as exited:
        options, status = None, int(exited.code or 0)

    from conformance.cli.output import OutputLost, say, show
    from conformance.errors import BadInput, EngineError

    # A CI runner's SIGTERM is treated as Ctrl-C, which reports what was found so far.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if status:
            say(error_text.getvalue().rstrip())
        elif not has_output:
            raise OutputLost("standard output is closed")
        elif options is None:
            show(help_text.getvalue().rstrip())
        else:
            status = import_module(f"conformance.cli.{options.command}").run(options)
    except (BadInput, EngineError, OutputLost) as error:
        say(f"error: {error}")
        return BAD_INPUT if isinstance(error, BadInput) else NO_ENGINE
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        say(f"error: {error}")
        return NO_ENGINE
    except Exception:  # noqa: BLE001 - Python would exit with 1, which means a violation
        say(f"{traceback.format_exc()}error: this is a fault in vllm-conformance, not in vLLM")
        return NO_ENGINE
    return status
