"""A file in which a process of the engine says why it is about to die. It has no other way."""

import os
import pickle
import tempfile
from functools import cache, wraps
from pathlib import Path
from typing import Any

from conformance.errors import EngineError
from conformance.observation.events import Event
from conformance.probes import failures

_VARIABLE = "VLLM_CONFORMANCE_LAST_WORDS"


def listen() -> None:
    """In the engine server, before an engine starts."""
    path = Path(tempfile.gettempdir(), f"last-words-{os.getpid()}")
    path.unlink(missing_ok=True)
    os.environ[_VARIABLE] = str(path)


def leave(word: list[Event] | EngineError, unless_left: bool = False) -> None:
    path = Path(os.environ[_VARIABLE])
    if not (unless_left and path.exists()):
        own = path.with_suffix(f".{os.getpid()}")
        own.write_bytes(pickle.dumps(word))
        own.replace(path)


def take() -> list[Event]:
    """The events up to and including a failure, if any were left. An error of ours is raised."""
    path = Path(os.environ[_VARIABLE])
    if not path.exists():
        return []
    word: list[Event] | EngineError = pickle.loads(path.read_bytes())
    path.unlink()
    if isinstance(word, EngineError):
        raise word
    return word


@cache
def leave_if_start_fails(kind: type[Any]) -> None:
    """The first to fail has the cause. Those that waited for it say only that it failed."""
    construct = kind.__init__

    @wraps(construct)
    def __init__(*args: Any, **kwargs: Any) -> None:
        try:
            construct(*args, **kwargs)
        except Exception as error:
            leave(failures.at_start(error), unless_left=True)
            raise

    kind.__init__ = __init__
