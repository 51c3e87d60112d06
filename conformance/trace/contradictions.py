"""Which fields of a request rule one another out."""

from itertools import pairwise

from conformance.errors import BadInput
from conformance.observation.facts import FINAL, OF_PROMPT_LOGPROBS, decoded, may_change_answer
from conformance.trace.ops import STRING, Abort, Add, LoadAdapter, Op, Pause, RemoveAdapter
from conformance.trace.routes import route_of


def refuse_contradictions(op: Op) -> None:
    if isinstance(op, Add):
        _refuse_in_add(op)
    elif isinstance(op, Abort) and op.slow_send and not op.hang_up:
        raise BadInput("slow_send is for a hang-up")
    if isinstance(op, LoadAdapter | RemoveAdapter) and not op.adapter:
        raise BadInput("adapters are numbered from 1")
    if isinstance(op, Pause) and (op.generation if op.sleep else op.level != 1):
        raise BadInput("level is for a sleep, and generation for a pause that is no sleep")


def _refuse_in_add(add: Add) -> None:
    if add.prefix and add.prefix.tokens > add.prompt:
        raise BadInput(f"a prefix of {add.prefix.tokens} does not fit a prompt of {add.prompt}")
    if add.images and add.embeds:
        raise BadInput("a request with images cannot have embeds")
    inset = "image" if add.images else "run of embeddings"
    for before, after in pairwise(add.insets):
        if after.at < before.end:
            raise BadInput(f"the {inset} at {after.at} overlaps the one at {before.at}")
    if add.insets and (last := add.insets[-1]).end > add.prompt:
        raise BadInput(f"the {inset} at {last.at} does not fit a prompt of {add.prompt}")
    if add.stop_after and (add.grammar or add.penalties):
        what = "a grammar" if add.grammar else "penalties"
        raise BadInput(f"a request with {what} cannot have stop_after")
    if (add.stop_after or add.grammar or add.penalties) and may_change_answer(add.params):
        raise BadInput(
            "params that may change the answer rule out stop_after, grammar and penalties"
        )
    if add.stops_on_string and "detokenize" in decoded(add.params):
        raise BadInput("a stop string sets detokenize itself")
    not_for_sessions = {
        "prompt logprobs": OF_PROMPT_LOGPROBS.intersection(decoded(add.params)),
        "params that may change the answer": may_change_answer(add.params),
        "n above 1": add.n > 1,
        "only a final output": add.outputs == FINAL,
        "images": add.images,
        "embeds": add.embeds,
        "a stop string": add.stop_on == STRING,
        "a grammar": add.grammar,
        "skips_cache": add.skips_cache,
    }
    for what, has_it in not_for_sessions.items() if add.resumable else ():
        if has_it:
            raise BadInput(f"a resumable request cannot have {what}")
    if add.held_after and not add.held_at:
        raise BadInput("held_after takes held_at")
    if add.held_at and (add.resumable or add.hangs_up or add.slow_send or add.is_scripted):
        raise BadInput("a held request is no session, has no transfer, and hangs up by an abort")
    if add.needs_http:
        _refuse_what_no_route_takes(add)
    if add.prefill and (add.n > 1 or add.insets):
        raise BadInput("a request with prefill = true cannot have n above 1, images or embeds")


def _refuse_what_no_route_takes(add: Add) -> None:
    route = route_of(add, pools=False)
    for what, has_it in {
        "resumable": add.resumable,
        "params": add.params,
        "stop_after": add.stop_after,
        "grammar": add.grammar,
        "penalties": add.penalties,
        "skips_cache": add.skips_cache,
        "a transfer": add.is_scripted or add.prefill,
        "embeds": add.embeds,
        "images on this route": add.images and not route.takes_images,
        "more prompts in a stream that is derendered": add.more_prompts
        and route.then
        and add.outputs != FINAL,
        "an adapter on this route": add.adapter and not route.takes_adapters,
        "more prompts on this route": add.more_prompts and not route.takes_prompts,
    }.items():
        if has_it:
            raise BadInput(f"a request with fields for HTTP cannot have {what}")
