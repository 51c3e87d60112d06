"""Results go to standard output, and everything else to standard error."""

import os
import sys
from contextlib import suppress
from typing import TextIO

from conformance.printable import printable


class OutputLost(Exception):
    """The result could not be written."""


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError:
        # Otherwise Python would flush again at exit, fail, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def show(text: str) -> None:
    try:
        _write(text, sys.stdout)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputLost(f"cannot write to standard output: {error.strerror}") from None


def say(text: str) -> None:
    """Write to standard error. A failure is ignored, so that the result is still printed."""
    with suppress(OSError):
        _write(printable(text), sys.stderr)
