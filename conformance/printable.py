"""IDs and exception text are the user's or vLLM's, and must not drive a terminal or a log."""


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """So that nobody's text can start a line of a log, where it might pass for ours."""
    return printable(text).replace("\n", "\\n")
