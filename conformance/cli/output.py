"""Results go to standard output, and everything else to standard error."""

import sys
from typing import TextIO

from conformance.report.text import printable


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def show(text: str) -> None:
    _write(text, sys.stdout)


def say(text: str) -> None:
    _write(printable(text), sys.stderr)
