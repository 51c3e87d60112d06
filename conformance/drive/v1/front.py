"""What V1's two fronts share."""

import itertools
import sys
from copy import deepcopy
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, get_args

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError
from vllm import EngineArgs, PoolingParams, SamplingParams
from vllm.config import KVEventsConfig, KVTransferConfig, PoolerConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import input_processor

from conformance.backends import models
from conformance.drive import settings
from conformance.drive.adapter import sampling_arguments
from conformance.drive.setup import Setup
from conformance.drive.topology import has_worker_processes, ranks_in
from conformance.drive.v1 import audio, images
from conformance.drive.v1.embeds import embedded_prompt
from conformance.drive.v1.surface import fields_of_params
from conformance.errors import BadInput, Unsupported
from conformance.observation.facts import ROWS_TO_SCORE, decoded
from conformance.observation.profile import SCRIPTED_CONNECTOR, Profile
from conformance.observation.tokens import PENALTY, STOP_TOKEN, Tokens
from conformance.probes.v1 import worker
from conformance.probes.v1.facts import OUTPUT_KINDS
from conformance.trace.ops import Add

AVAILABLE = settings.names_of(EngineArgs)
_MODULE = "kv_connector_module_path"
_SCRIPTED = "conformance.backends.scripted_connector"  # older releases lack what it imports
# In the presets' tokenizer: an even token and then an odd one, for as long as it is asked.
_EVEN, _ODD = ("".join(map(chr, range(0x4E00 + first, 0x4F00, 2))) for first in (8, 9))
# No token can complete it. Once complete, it would allow the end of text, and then anything.
_GRAMMAR = f"([{_EVEN}][{_ODD}])*#"
_OUTPUT_KINDS = {ours: theirs for theirs, ours in OUTPUT_KINDS.items()}


def engine_arguments(setup: Setup, base: dict[str, object]) -> dict[str, object]:
    given = {name: value for name, value in setup.settings.items() if name in AVAILABLE}
    if given.get("enable_prefix_caching") and "mamba_cache_mode" in AVAILABLE:
        # Some releases default to a mode that later ones dropped, and that is not modelled.
        given.setdefault("mamba_cache_mode", "align")
    if isinstance(transfer := given.get("kv_transfer_config"), dict):
        # vLLM writes into it.
        ours = {_MODULE: _SCRIPTED, "kv_role": "kv_both"}
        implied = ours if transfer.get("kv_connector") == SCRIPTED_CONNECTOR else {}
        given["kv_transfer_config"] = KVTransferConfig(**implied | _importable(deepcopy(transfer)))
    if isinstance(events := given.get("kv_events_config"), dict):
        given["kv_events_config"] = KVEventsConfig(**events)
    if isinstance(pooler := given.get("pooler_config"), dict):
        given["pooler_config"] = PoolerConfig(**pooler)
    if isinstance(speculation := given.get("speculative_config"), dict):
        given["speculative_config"] = models.with_drafter(setup.model, speculation)
    if "tokenizer" in given:
        given["tokenizer"] = models.tokenizer_named(setup.model, given["tokenizer"])
    if has_worker_processes(setup.settings):
        given["worker_extension_cls"] = f"{worker.__name__}.{worker.Extension.__name__}"
        given["distributed_executor_backend"] = "mp"
    elif ranks_in(setup.settings) > 1:
        # A rank is held where its worker would wait, so the two share a process.
        given["distributed_executor_backend"] = "uni"
    return {**base, **given}


def _importable(transfer: dict[str, Any]) -> dict[str, Any]:
    """A cached release cannot import a user's connector, so its file may be named instead."""
    if str(module := transfer.get(_MODULE, "")).endswith(".py"):
        path = Path(module).absolute()
        sys.path += {str(path.parent)}.difference(sys.path)
        transfer[_MODULE] = path.stem
    return transfer


def prompt_of(tokens: Tokens, add: Add, engine: Any, renders: bool = False) -> dict[str, object]:
    """With `renders`, its images go through vLLM's processor, and the cache in front of that."""
    if renders and add.images:
        return dict(engine.renderer.render_cmpl([images.unrendered(tokens, add)])[0])
    prompt: dict[str, object] = {"type": "token", "prompt_token_ids": list(tokens)}
    if add.embeds:
        prompt = embedded_prompt(tokens, add, engine.model_config)
    if add.salt:
        prompt["cache_salt"] = str(add.salt)
    if engine.model_config.is_encoder_decoder:
        return audio.with_clip(prompt, tokens, engine.model_config.hf_config)
    return prompt | images.prompt_fields(add.images) if add.images else prompt


def params_for(add: Add, profile: Profile, engine: Any) -> Any:
    if profile.pools:
        task = "token_embed" if add.per_token else "embed"
        return PoolingParams(task=task, **_plain_fields(add, PoolingParams))
    arguments = arguments_for(add, profile, engine)
    return SamplingParams(**arguments, output_kind=_OUTPUT_KINDS[add.outputs])


def arguments_for(add: Add, profile: Profile, engine: Any) -> dict[str, Any]:
    """Of its `SamplingParams`."""
    vocabulary = engine.model_config.get_vocab_size()
    arguments = sampling_arguments(add, profile, vocabulary, _stop_at)
    if add.stops_on_string:
        # Every token is forced, and the string is so many of them.
        text = engine.get_tokenizer().decode([STOP_TOKEN] * (add.stops_at or 1))
        arguments |= {"stop": [text], "stop_token_ids": [], "min_tokens": 0, "detokenize": True}
    if add.grammar:
        arguments["structured_outputs"] = StructuredOutputsParams(regex=_GRAMMAR)
    if add.is_scripted:
        arguments["extra_args"] = import_module(_SCRIPTED).params_for(add)
    if add.reports_hits:
        arguments["extra_args"] = arguments.get("extra_args", {}) | {"kv_cache_report_mode": "full"}
    if add.skips_cache:
        arguments["skip_reading_prefix_cache"] = True
    if add.penalties:
        arguments |= {"frequency_penalty": PENALTY, "presence_penalty": PENALTY}
    # As the API server does, since nothing else uses these.
    arguments["skip_clone"] = True
    if add.params:
        arguments |= _plain_fields(add, SamplingParams)
    if len(rows := arguments.get(ROWS_TO_SCORE) or ()) == 1:
        places = add.prompt - 1 - (arguments.get("prompt_logprob_start") or 0)
        arguments[ROWS_TO_SCORE] = [*rows] * places
    return arguments


def _plain_fields(add: Add, params: type) -> dict[str, object]:
    fields, given = fields_of_params(params), deepcopy(decoded(add.params))
    if lacking := given.keys() - fields.keys():
        raise Unsupported(f"this vLLM's {params.__name__} has no {min(lacking)}")
    return {name: _as_declared(name, value, fields[name].kind) for name, value in given.items()}


def _as_declared(name: str, value: object, kind: Any) -> object:
    try:
        return _validator(kind)(value)
    except ValidationError as error:
        raise BadInput(f"params: {name}: {error.errors()[0]['msg']}") from None
    except (TypeError, ValueError) as error:
        raise BadInput(f"params: {name}: {error}") from None


@cache
def _validator(kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python
    except PydanticSchemaGenerationError:
        # A struct of msgspec's, which is given as a table.
        return lambda value: value and get_args(kind)[0](**value)


def _stop_at(position: int) -> dict[str, Any]:
    """min_tokens bars the stop token until its position, and then the bias forces it."""
    return {"min_tokens": position - 1, "logit_bias": {STOP_TOKEN: 100.0}}


def takes_logit_bias(engine: Any) -> bool:
    """Some releases refuse it, or min_tokens, under speculative decoding."""
    params = SamplingParams(detokenize=False, min_tokens=1, logit_bias={8: 1.0})
    prompt = prompt_of((8,), Add("trial", 1, 1), engine)
    try:
        engine.input_processor.process_inputs(
            "trial", prompt, params, supported_tasks=("generate",)
        )
    except (ValueError, VLLMValidationError):
        return False
    return True


def restart_suffixes() -> None:
    """vLLM ends each ID at random. Ours count, so that a replay sorts them as the search did."""
    suffixes = (f"{number:08x}" for number in itertools.count())
    input_processor.random_uuid = suffixes.__next__
