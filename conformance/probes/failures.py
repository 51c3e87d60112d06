"""Tell vLLM's exceptions from our own, and its refusals from its crashes."""

import dis
import linecache
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FunctionType, TracebackType
from typing import Any

from conformance.errors import (
    BadInput,
    EngineError,
    SettingsRefused,
    SettingUnsupported,
    StandInFault,
    StartCrashed,
    Unsupported,
)
from conformance.observation.events import Failed
from conformance.probes import renames, stand_in_errors
from conformance.probes.hooks import guarded

_STAND_INS = "conformance.backends"
_PROBES = tuple(
    f"conformance.{part}" for part in ("drive", "observation", "patching", "probes", "process")
)
# torch has no type of exception for a missing device or compiled kernel, and vLLM asserts.
_WANTS_DEVICE = re.compile(
    r"NVIDIA driver|No CUDA GPUs|compiled with CUDA|'_OpNamespace'|from the 'CPU' backend"
    r"|^assert .*\bis_cuda\b",
    re.MULTILINE,
)
# As an engine starts, these are about the machine or the model's files.
_OF_THE_MACHINE = {"OSError", "MemoryError", "OutOfMemoryError", "ModuleNotFoundError"}
_READS_MODELS = ("transformers", "huggingface_hub", "safetensors")


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def _module(entry: TracebackType) -> str:
    return str(entry.tb_frame.f_globals.get("__name__", ""))


def _is_vllms(entry: TracebackType) -> bool:
    return _module(entry).partition(".")[0] == "vllm"


def _place(entry: TracebackType) -> str:
    return f"{_module(entry)}.{entry.tb_frame.f_code.co_name}"


def raise_if_ours(error: BaseException) -> None:
    """Neither a probe that cannot read this vLLM nor a gap in a backend is a finding."""
    if isinstance(error, BadInput | EngineError):
        raise error
    # An alias raises what Python would have raised in its caller.
    entries = [entry for entry in _entries(error) if _module(entry) != renames.__name__]
    if not entries:
        return
    what, last = f"{type(error).__name__}: {error}", entries[-1]
    if _module(last).startswith(_PROBES):
        if isinstance(error, AttributeError) and error.name:
            raise renames.missing(error.obj, error.name) from error
        raise EngineError(
            f"cannot observe this vLLM, whose internals differ from those we know: "
            f"{what} (in {_place(last)})"
        ) from error
    if stand_in_errors.is_breach(error):
        return
    owners = [e for e in entries if _is_vllms(e) or _module(e).startswith(_STAND_INS)]
    owner = owners[-1] if owners else last
    if _module(owner).startswith(_STAND_INS):
        if isinstance(error, stand_in_errors.Lacks):
            raise SettingUnsupported(str(error), error.setting) from error
        if isinstance(error, NotImplementedError):
            raise Unsupported(str(error)) from error
        raise _stand_in_fault(f"a stand-in failed, in {_place(owner)}: {what}", error)
    if _is_about_stand_in(error):
        raise _stand_in_fault(f"a stand-in lacks what {_place(owner)} needs: {what}", error)
    line = linecache.getline(last.tb_frame.f_code.co_filename, last.tb_lineno).strip()
    if _WANTS_DEVICE.search(f"{error}\n{line}"):
        lack = f"{_place(owner)} needs a device or a kernel that this backend lacks"
        raise Unsupported(f"{lack}: {what if str(error) else line}") from error


def _stand_in_fault(what: str, error: BaseException) -> StandInFault:
    stack = "".join(traceback.format_exception(error, limit=-6))
    return StandInFault(f"{what}\n{stack}This is a fault in vllm-conformance, not in vLLM")


def _is_about_stand_in(error: BaseException) -> bool:
    """Python raises these in the caller: a missing attribute, and arguments that do not fit."""
    if isinstance(error, AttributeError):
        kind = error.obj if isinstance(error.obj, type) else type(error.obj)
        is_vllms_too = any(base.__module__.startswith("vllm") for base in kind.__mro__)
        return kind.__module__.startswith(_STAND_INS) and not is_vllms_too
    callee, is_call, _ = str(error).partition("() ")
    return isinstance(error, TypeError) and bool(is_call) and callee in _stand_in_functions()


def _stand_in_functions() -> Iterator[str]:
    modules = [module for name, module in sys.modules.items() if name.startswith(_STAND_INS)]
    for member in (member for module in modules for member in vars(module).values()):
        for each in vars(member).values() if isinstance(member, type) else (member,):
            if isinstance(each, FunctionType) and each.__module__.startswith(_STAND_INS):
                yield each.__qualname__


_OF_CALLERS = ("builtins", "vllm.exceptions")


def failed(error: BaseException) -> Failed:
    raise_if_ours(error)
    # V0's model runner re-raises everything from a wrapper, which would be the cause of all.
    while error.__cause__ and type(error.__cause__) is type(error):
        error = error.__cause__
        raise_if_ours(error)
    functions = (entry.tb_frame.f_code.co_name for entry in _entries(error) if _is_vllms(entry))
    inside = [function for function in functions if not function.startswith("<")]
    # One that a part of the engine defines for itself is no answer to a caller.
    is_for_callers = isinstance(error, ValueError) or type(error).__module__ in _OF_CALLERS
    return Failed(
        "exception",
        type(error).__name__,
        renames.as_we_know(inside[-1]) if inside else "unknown",
        str(error),
        "".join(traceback.format_exception(error)),
        is_deliberate=bool(error.__traceback__) and _is_deliberate(error) and is_for_callers,
    )


def at_start(error: BaseException) -> EngineError:
    """What it means that starting an engine raised this."""
    try:
        failure = failed(error)
    except EngineError as ours:
        return ours
    what = f"{failure.error} in {failure.where}: {failure.message}"
    is_of_machine = any(kind.__name__ in _OF_THE_MACHINE for kind in type(error).__mro__)
    if is_of_machine or any(_module(e).startswith(_READS_MODELS) for e in _entries(error)):
        return EngineError(f"vLLM did not start: {what}")
    if not _is_deliberate(error):
        return StartCrashed(failure)
    return SettingsRefused(f"vLLM did not start: {what}", _reason(_validators_own(error)))


def _validators_own(error: BaseException) -> BaseException:
    """pydantic wraps what vLLM's checks of a config raise."""
    if type(error).__module__.startswith("pydantic_core"):
        for each in error.errors():  # type: ignore[attr-defined]
            if isinstance(own := each.get("ctx", {}).get("error"), BaseException):
                return own
    return error


def _is_deliberate(error: BaseException) -> bool:
    """A `raise` in vLLM, or an `assert` that gives a reason, unless it passes an accident on."""
    if type(error := _validators_own(error)).__module__.startswith("pydantic_core"):
        return True
    *_, last = _entries(error)
    is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    if not (is_raised and _is_vllms(last)) or (type(error) is AssertionError and not error.args):
        return False
    cause = error.__cause__
    is_wrapper = type(error) in (Exception, RuntimeError, type(cause))
    return not (cause and cause.__traceback__ and is_wrapper) or _is_deliberate(cause)


def _reason(error: BaseException) -> str:
    sentence = " ".join(str(error).split()).partition(". ")[0]
    return re.sub(r"\b[0-9]+(?:\.[0-9]+)?\b", "N", sentence)[:160] or type(error).__name__


def note_those_of(owner: object, method: str, note: Callable[[Failed | EngineError], None]) -> None:
    original, tell = getattr(owner, method), guarded(lambda error: note(theirs_or_ours(error)))

    def noting(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            tell(error)
            raise

    setattr(owner, method, noting)


def theirs_or_ours(error: Exception) -> Failed | EngineError:
    """For a process that can only pass it on."""
    try:
        return failed(error)
    except EngineError as ours:
        return ours


def exited(status: int, where: str, stack: str = "") -> Failed:
    how = (signal.strsignal(-status) or "signal") if status < 0 else f"exit status {status}"
    return Failed("exit", how, where, "the process ended", stack)
