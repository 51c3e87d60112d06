"""How a stand-in says that vLLM asked for what no device could do.

Any other exception from a stand-in is a fault of ours, and is never put down to vLLM.
"""

from typing import TypeVar

_Error = TypeVar("_Error", bound=Exception)
_NOTE = "vLLM asked for this, and a real device would have failed too."


class Lacks(NotImplementedError):
    """This backend cannot run this model with that setting."""

    def __init__(self, setting: str, why: str) -> None:
        super().__init__(f"{why}, so it cannot take {setting}; the sim backend can")
        self.setting = setting


def breach(error: _Error) -> _Error:
    error.add_note(_NOTE)
    return error


def is_breach(error: BaseException) -> bool:
    return _NOTE in getattr(error, "__notes__", ())
