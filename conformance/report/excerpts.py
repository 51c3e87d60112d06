"""Cut text of any length down to what a report has room for, and say where it was cut."""


def shorten(line: str, most: int) -> str:
    """Both ends stay: IDs differ at their end, and so do paths."""
    if len(line) <= most:
        return line
    tail = most // 3
    return f"{line[: most - tail - 1]}…{line[len(line) - tail :]}"


def excerpt(text: str, most_lines: int, most_columns: int = 400) -> str:
    """Both ends stay: a traceback has its cause last, and a dump of threads has it first."""
    lines = text.rstrip().split("\n")
    if len(lines) > most_lines:
        kept = (most_lines - 1) // 2
        lines[kept:-kept] = [f"[… {len(lines) - 2 * kept:,} lines left out …]"]
    return "\n".join(shorten(line, most_columns) for line in lines)
