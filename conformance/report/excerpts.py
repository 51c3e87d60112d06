"""Shorten text to fit a report, and mark where it was cut."""


def shorten(line: str, most: int) -> str:
    """Cut the middle, since IDs and paths differ at their ends."""
    if len(line) <= most:
        return line
    tail = most // 3
    return f"{line[: most - tail - 1]}…{line[len(line) - tail :]}"


def excerpt(text: str, most_lines: int, most_columns: int = 400) -> str:
    """Cut the middle, since a traceback has its cause last, and a thread dump has it first."""
    lines = text.rstrip().split("\n")
    if len(lines) > most_lines:
        kept = (most_lines - 1) // 2
        lines[kept:-kept] = [f"[… {len(lines) - 2 * kept:,} lines left out …]"]
    return "\n".join(shorten(line, most_columns) for line in lines)
