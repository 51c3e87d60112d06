"""The `vllm-conformance` command. Only the parser loads before a command is chosen."""

import os
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from conformance.cli.parser import parse

FOUND, BAD_INPUT, NO_ENGINE, INTERRUPTED = 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)

    from conformance.cli.output import say
    from conformance.engines import EngineError
    from conformance.trace.errors import BadInput

    # A runner's polite stop is treated as Ctrl-C, which reports what was found so far.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status: int = import_module(f"conformance.cli.{options.command}").run(options)
        sys.stdout.flush()
    except (BadInput, EngineError) as error:
        say(f"error: {error}")
        return BAD_INPUT if isinstance(error, BadInput) else NO_ENGINE
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception:  # noqa: BLE001 - Python would exit with 1, which means a violation
        say(f"{traceback.format_exc()}error: this is a fault in vllm-conformance, not in vLLM")
        return NO_ENGINE
    return status
