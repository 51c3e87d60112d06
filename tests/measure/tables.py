"""Write a measurement into reports/."""

import os
import platform
from pathlib import Path

REPORTS = Path(__file__).parents[2] / "reports"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def write(name, title, method, *sections):
    machine = f"{os.cpu_count()} {platform.machine()} cores and no GPU"
    origin = f"Written by `python -m tests.measure.{name.replace('-', '_')}`, on {machine}."
    text = "\n\n".join([f"# {title}", origin, method.strip(), *sections])
    print(text)
    (REPORTS / f"{name}.md").write_text(f"{text}\n")
