"""Have vLLM resolve a deployment's settings into its config. No refusal repeats their text."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from typing import Any
from unittest.mock import patch

from vllm import EngineArgs, envs
from vllm.engine import arg_utils
from vllm.usage.usage_lib import UsageContext

from conformance.backends import models, sim
from conformance.drive.served import CONNECTOR, EVENTS, without_text
from conformance.drive.v1 import serve_connectors
from conformance.errors import BadInput, EngineError
from conformance.trace.model import Settings


class Refused(Exception):
    """vLLM's message without the user's text, and then the kinds of error behind it."""


def most_that_resolves(
    model: str, read: Settings, needed: Collection[str], environment: dict[str, str]
) -> tuple[Any, Settings, Settings]:
    """The config, the drafter's options, and the settings that they come from.

    One that is not `needed` may be refused only for want of a device, and is then left out.
    """
    with suppress(Refused):
        return *resolved(model, read, environment), read
    taken = {name: read[name] for name in read if name in needed}
    try:
        found = resolved(model, taken, environment)
    except Refused as refusal:
        raise _blame(model, taken, environment, refusal) from None
    for name in sorted(read.keys() - taken.keys()):
        with suppress(Refused):
            found = resolved(model, taken | {name: read[name]}, environment)
            taken[name] = read[name]
    return *found, taken


def _blame(model: str, taken: Settings, environment: dict[str, str], why: Refused) -> Exception:
    def resolves(settings: Settings, variables: dict[str, str]) -> bool:
        with suppress(Refused):
            return bool(resolved(model, settings, variables))
        return False

    if not resolves({}, {}):
        if "RepositoryNotFoundError" in why.args[1:]:
            return BadInput(f"the hub has no model {model!r}, or it is private")
        return EngineError(
            f"vLLM cannot read the model's config, with no code of the model's run: {why.args[0]}"
        )
    names = [
        f"--{name.replace('_', '-')}"
        for name in taken
        if resolves({key: taken[key] for key in taken if key != name}, environment)
    ]
    return BadInput(f"vLLM refuses {' with '.join(names) or 'it'} for this model: {why.args[0]}")


def resolved(model: str, settings: Settings, environment: dict[str, str]) -> tuple[Any, Settings]:
    """The drafter is only noted, since to make its config would fetch its model."""
    arguments = {**models.engine_args(model), **sim.ENGINE_ARGS, **deepcopy(settings)}
    arguments.pop(EVENTS, None)
    if transfer := arguments.get(CONNECTOR):
        arguments[CONNECTOR] = serve_connectors.harmless(transfer)
    drafter: Settings = {}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, environment))
        stack.enter_context(patch.object(arg_utils, "SpeculativeConfig", drafter.update))
        stack.enter_context(serve_connectors.standing_in_for_missing())
        envs.disable_envs_cache()  # an engine that ran here has switched it on
        try:
            config = EngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
        except Exception as error:  # noqa: BLE001 - vLLM refuses in many ways
            raise Refused(_without_values(error, settings), *_kinds_of(error)) from None
    return config, drafter


def _kinds_of(error: BaseException | None) -> Iterator[str]:
    while error:
        yield type(error).__name__
        error = error.__cause__ or error.__context__


def _without_values(error: Any, settings: Settings) -> str:
    is_pydantics = type(error).__module__.startswith("pydantic_core")
    # pydantic's own text quotes its input, and cuts it short.
    message = "; ".join(each["msg"] for each in error.errors()) if is_pydantics else str(error)
    return " ".join(without_text(message, settings).split()) or type(error).__name__
