"""Make docs/timeline.png: replay a fixture, and photograph its timeline in Chromium."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from conformance.report import html, text
from conformance.run.replay import replay
from conformance.trace.fixtures import shipped_fixtures
from tests.harness import engine_on

PICTURE = Path(__file__).parents[2] / "docs" / "timeline.png"
FIXTURE, RELEASE = "resume-from-unwritten-state", "0.35.0"
WIDTH = 1080
# Chromium photographs its window, so a copy of the page is first asked how tall that must be.
MEASURE = "<script>document.title = Math.ceil(document.body.offsetHeight)</script>"


def browse(chromium: str, source: str, height: int, action: str) -> str:
    with TemporaryDirectory() as scratch:
        page = Path(scratch, "page.html")
        page.write_text(source, encoding="utf-8")
        words = [
            chromium,
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-first-run",
            "--hide-scrollbars",
            "--force-device-scale-factor=1.4",
            f"--window-size={WIDTH},{height}",
            f"--user-data-dir={scratch}/profile",
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            action,
            page.as_uri(),
        ]
        return subprocess.run(words, check=True, capture_output=True, text=True, timeout=120).stdout


def main() -> None:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        sys.exit("chromium is not on PATH")
    trace = shipped_fixtures()[FIXTURE]
    with engine_on(RELEASE, "sim") as engine:
        result = replay(engine, trace).result
    finding = next((f for f in result.findings if trace.expect.matches(f.signature)), None)
    if not finding:
        sys.exit(f"{FIXTURE} did not reproduce on vLLM {RELEASE}")
    template = html._environment().from_string(Path(__file__).with_suffix(".html").read_text())
    source = template.render(finding=finding, subtitle=text.engine_line(result))
    with_script = re.sub('<meta http-equiv="Content-Security-Policy".*>', "", source) + MEASURE
    (height,) = re.findall(r"<title>(\d+)<", browse(chromium, with_script, 1000, "--dump-dom"))
    browse(chromium, source, int(height), f"--screenshot={PICTURE}")
    print(f"{PICTURE}: {PICTURE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
