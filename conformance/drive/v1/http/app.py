"""Build the app of `vllm serve`, with the operator's routes switched on."""

import asyncio
import itertools
import logging
import uuid
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import anyio.to_thread
import vllm.utils
from pydantic import BaseModel
from starlette.datastructures import State
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

from conformance.drive.setup import Setup
from conformance.drive.v1.http import environment
from conformance.trace.model import PRESETS
from conformance.trace.routes import CHAT_TEMPLATE, MODEL, SERVER_FLAGS

# Each image names its own size, and some releases have the token-in routes off.
_ALWAYS = ("trust_request_mm_kwargs", "enable_scale_out", "enable_tokenizer_info_endpoint")
_LOADED_LATE = (
    "anyio._backends._asyncio",
    "vllm.parser.engine.registered_adapters",
    "vllm.entrypoints.openai.responses.streaming_events",
    "vllm.entrypoints.openai.responses.protocol",
)


def default_arguments() -> Namespace:
    environment.enter()
    arguments: Namespace = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    vars(arguments).update({name: True for name in _ALWAYS if name in arguments})
    return arguments


def prepare_for_many() -> None:
    """What each server would import or build as it starts, or at its first request."""
    build_app(default_arguments(), ("generate",), None)
    for name in _LOADED_LATE:
        with suppress(ImportError):
            for each in vars(import_module(name)).values():
                if isinstance(each, type) and issubclass(each, BaseModel) and each is not BaseModel:
                    each.model_rebuild(raise_errors=False)  # type: ignore[attr-defined]


def _arguments(setup: Setup, config: Any) -> Namespace:
    arguments, settings = default_arguments(), setup.settings
    vars(arguments).update(
        {name: settings[name] for name in SERVER_FLAGS if name in settings and name in arguments},
        model=config.model_config.model,
        served_model_name=[MODEL],
        # Each part of the state would hash the whole config, for each example.
        fingerprint_mode="custom",
        fingerprint_value="conformance",
        structured_outputs_config=config.structured_outputs_config,
        disable_log_stats=settings.get("disable_log_stats", True),
        enable_auto_tool_choice=bool(settings.get("tool_call_parser")),
        enable_log_requests=bool(settings.get("enable_log_outputs")),
        chat_template=CHAT_TEMPLATE if setup.model in PRESETS else None,
    )
    return arguments


def paths_of(app: Any) -> set[str]:
    return {route.path for route in app.routes if vars(route).get("include_in_schema")}


class _LoggedExceptions(logging.Handler):
    def __init__(self, note: Callable[[BaseException], None]) -> None:
        super().__init__()
        self._note = note

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            self._note(record.exc_info[1])


class Server:
    def __init__(
        self, setup: Setup, engine: Any, tasks: Any, note: Callable[[BaseException], None]
    ) -> None:
        """`note` hears of each exception that the app logs, or turns into a response."""
        self._engine, self._tasks = engine, tasks
        anyio.to_thread.run_sync = _in_loop
        self.arguments = _arguments(setup, engine.vllm_config)
        self.app = build_app(self.arguments, tasks, engine.model_config)
        # Each part of the state would read the model's files again, for each example.
        defaults = engine.model_config.try_get_generation_config()
        vars(engine.model_config)["try_get_generation_config"] = partial(deepcopy, defaults)
        self.paths = paths_of(self.app)
        handlers = self.app.exception_handlers
        handlers.update({kind: _noting(handler, note) for kind, handler in handlers.items()})
        logging.getLogger("vllm.entrypoints").addHandler(_LoggedExceptions(note))

    async def renew(self) -> None:
        """All that the app keeps is in its state."""
        numbers = (uuid.UUID(int=number) for number in itertools.count(1))
        # Its IDs count, so that a replay sorts them as the search did.
        vllm.utils.uuid = SimpleNamespace(uuid4=numbers.__next__)
        # The launcher adds these, for when the engine dies.
        self.app.state = State({"server": SimpleNamespace(should_exit=False), "draining": False})
        await init_app_state(self._engine, self.app.state, self.arguments, self._tasks)

    def parts(self) -> Iterator[object]:
        return (self.app.state[name] for name in self.app.state)


async def _in_loop(job: Callable[..., Any], *args: object, **_: object) -> Any:
    """Starlette has threads of its own, which the loop does not see."""
    return await asyncio.get_running_loop().run_in_executor(None, job, *args)


def _noting(handler: Any, note: Callable[[BaseException], None]) -> Callable[..., Any]:
    async def handle(request: object, error: BaseException) -> Any:
        note(error)
        return await handler(request, error)

    return handle
