"""Write a measurement into reports/."""

import json
import os
import platform
import sys
from pathlib import Path

REPORTS = Path(__file__).parents[2] / "reports"
PARTS = REPORTS / "parts"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def write(name, title, method, *sections):
    machine = f"{os.cpu_count()} {platform.machine()} cores and no GPU"
    origin = f"Written by `python -m tests.measure.{name}`, on {machine}."
    text = "\n\n".join([f"# {title}", origin, method.strip(), *sections])
    print(text)
    (REPORTS / f"{name}.md").write_text(f"{text}\n")


def is_kept(path):
    """Each part's result is kept, and `--resume` takes up those that are there."""
    return "--resume" in sys.argv and path.exists()


def part(name, function, *arguments):
    path = PARTS / f"{name}.json"
    if not is_kept(path):
        PARTS.mkdir(exist_ok=True)
        path.write_text(json.dumps(function(*arguments)))
    return json.loads(path.read_text())
