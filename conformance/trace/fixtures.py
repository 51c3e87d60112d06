"""The shipped fixtures: one trace for each known vLLM bug."""

from functools import cache
from pathlib import Path

from conformance.errors import BadInput, unknown
from conformance.trace.model import Trace
from conformance.trace.read import read_trace


@cache
def fixture_paths() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel carries them inside the package; a checkout keeps them beside it.
    folder = package / "_fixtures"
    if not folder.is_dir():
        folder = package.parent / "fixtures"
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


@cache
def shipped_fixtures() -> dict[str, Trace]:
    return {name: read_trace(path) for name, path in fixture_paths().items()}


def find_traces(given: str) -> list[Path]:
    """The trace files that a file's path, a folder's path or a fixture's name stands for."""
    path = Path(given)
    try:
        if path.is_dir():
            found = sorted(file for file in path.rglob("*") if file.suffix.lower() == ".toml")
            if not found:
                raise BadInput(f"{given}: this folder holds no .toml file")
            return found
        if path.exists():
            return [path]
    except OSError as error:
        raise BadInput(f"{given}: cannot be read: {error.strerror}") from None
    name = given.strip().lower().removesuffix(".toml")
    if name in fixture_paths():
        return [fixture_paths()[name]]
    nearby = map(str, path.parent.glob("*.toml"))
    raise BadInput(unknown("trace file or fixture", given, {*fixture_paths(), *nearby}))


def find_trace(given: str) -> Path:
    path, *others = find_traces(given)
    if others:
        raise BadInput(f"{given} holds {len(others) + 1} traces; name one, such as {path}")
    return path
