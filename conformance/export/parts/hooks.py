"""The functions that a check or `export` defines, and a driver calls with itself as `run`."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

scenario: Callable[[Any], None]
operations: Callable[[Any], tuple[object, ...]]
create_scheduler: Callable[[Path], Any]
redraw_weights: Callable[[Any], None]

requests: Callable[[Any], Awaitable[None]]
symptom: Callable[[Any], Awaitable[str | None]]
LASTS: bool

begin: Callable[[Any], None]
on_batch: Callable[[Any, Any], None]
on_any_output: Callable[[Any, Any], None]
on_output: Callable[[Any, Any, Any], None]
after_abort: Callable[[Any], None]
after_change: Callable[[Any], None]
on_stall: Callable[[Any], None]
at_end: Callable[[Any], None]
watching_for_the_crash: Callable[[], AbstractContextManager[None]]
