"""Write exported files with a checksum on the last line, so that edited ones are not replaced."""

from hashlib import sha256
from pathlib import Path

from conformance.errors import BadInput
from conformance.report import atomic_files

_LAST_LINES = {
    ".py": "# Written by vllm-conformance export ({})\n",
    ".md": "<!-- Written by vllm-conformance export ({}) -->\n",
}


def _with_checksum(content: bytes, path: Path) -> bytes:
    return content + _LAST_LINES[path.suffix].format(sha256(content).hexdigest()[:12]).encode()


def refuse_if_edited(path: Path) -> None:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return
    except OSError as error:
        raise BadInput(f"cannot replace {path}: {error.strerror}") from None
    if content != _with_checksum(content[: len(content) - len(_with_checksum(b"", path))], path):
        raise BadInput(
            f"{path} has been edited, or is not export's own. Give --force to replace it, "
            "or another --out"
        )


def write(path: Path, content: str) -> None:
    try:
        atomic_files.write(path, _with_checksum(f"{content}\n".encode(), path).decode())
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
