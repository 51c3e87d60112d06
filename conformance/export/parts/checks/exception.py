import contextlib
import traceback
from collections.abc import Iterator

from conformance.export.parts.given import RAISED
from conformance.export.parts.watching import Bug


@contextlib.contextmanager
def watching_for_the_crash() -> Iterator[None]:
    """No legal call should raise."""
    error_type, function = RAISED
    try:
        yield
    except Exception as error:
        # The model runner may raise it again from a wrapper.
        first = error.__cause__ if isinstance(error.__cause__, type(error)) else error
        frames = [frame for frame, _ in traceback.walk_tb(first.__traceback__)]
        in_vllm = [f.f_code.co_name for f in frames if f.f_globals["__name__"].startswith("vllm.")]
        if type(first).__name__ != error_type or function not in in_vllm:
            raise
        traceback.print_exc()
        raise Bug(f"a legal sequence of calls made {function} raise {first!r}") from None
