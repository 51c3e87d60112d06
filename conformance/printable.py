"""Escape control characters, so that IDs and exception text cannot affect a terminal or a log."""


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """Also escape newlines, so that foreign text cannot pass for a line of our own log."""
    return printable(text).replace("\n", "\\n")
