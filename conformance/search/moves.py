"""Beside the engine: what the machine's rules do, where that depends on the engine's state."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

from conformance.check.requests import Phase
from conformance.observation.calls import KEEP, MEMORIES
from conformance.observation.facts import CUMULATIVE, FINAL
from conformance.observation.profile import Feature
from conformance.run.run import Run
from conformance.search.cache_readers import read_what_is_doubted
from conformance.search.client import Client
from conformance.search.shapes import Manner, Shape, chosen, length_for, longest_prompt
from conformance.trace.ops import (
    STEP,
    Add,
    Append,
    CallMethod,
    EndInput,
    FailCopy,
    Finish,
    HandOver,
    LoadAdapter,
    Pause,
    Prefix,
    ResetPrefixCache,
    Resume,
    Step,
)

Victim = Literal["nobody", "preempted", "running"]
_LASTING_EVERY = 5


def play(move: Callable[..., Any], arguments: tuple[Any, ...], run: Run) -> Any:
    answer = move(client := Client(run), *arguments)
    read_what_is_doubted(client)
    return answer


def serve(client: Client, shape: Shape, prompt: int | None = None) -> Add:
    client.do(Finish((add := client.add(shape, prompt=prompt)).id))
    return add


def add_again(client: Client, shape: Shape) -> None:
    if not client.is_open(shape.id):
        client.add(shape)


def abort_in_phase(client: Client, phase: Phase, shape: Shape, which: int, manner: Manner) -> None:
    if not client.calls(phase):
        is_chunked = phase is Phase.PREFILL
        client.add(
            shape, prompt=client.profile.chunk + 1 + shape.prompt % 8 if is_chunked else None
        )
        client.step_until(lambda: client.calls(phase))
    client.abort_one(phase, which, manner)


def give_up_late(
    client: Client, shape: Shape, max_tokens: int, manner: Manner, adds_again: bool
) -> None:
    name = client.add(shape, max_tokens=max_tokens).id
    held = Step(hold=client.can(Step(hold=True)))
    client.step_until(lambda: name not in client.live_ids(), held)
    client.abort(name, manner)
    if adds_again:
        add_again(client, shape._replace(trait=None, id=name))


def crowd(client: Client, shapes: Sequence[Shape]) -> None:
    block = client.profile.block_size
    share = max(block, client.tokens_in(client.profile.blocks // len(shapes), 2))
    for place, shape in enumerate(shapes):
        prompt = share + chosen((-1, 0, -2, 1, -block, block + 1), shape.prompt)
        growth = min(2 + shape.output % (2 * block), 16)
        client.add(shape._replace(priority=len(shapes) - place), prompt=prompt, max_tokens=growth)
        client.step(1)
    client.step_until(lambda: client.calls(Phase.PREEMPTED))


def overcommit(
    client: Client, rivals: Sequence[Shape], first_is_urgent: bool, stagger: int
) -> None:
    block = client.profile.block_size
    for place, shape in enumerate(rivals):
        room = min(client.free_tokens(), longest_prompt(client.profile))
        prompt = room - chosen((0, 1, block, block + 1, 2 * block, room // 2), shape.prompt)
        client.add(shape._replace(priority=place if first_is_urgent else 2 - place), prompt=prompt)
        client.step(stagger)
    client.step_until(lambda: client.calls(Phase.PREEMPTED))


def run_out_of_blocks(client: Client, shapes: Sequence[Shape]) -> None:
    # A request that is pooled has no answer to grow by.
    if client.profile.pools:
        overcommit(client, shapes, first_is_urgent=False, stagger=1)
    else:
        crowd(client, shapes)


def abort_victim(client: Client, victim: Victim, which: int, manner: Manner) -> None:
    running = Phase.PREFILL if client.calls(Phase.PREFILL) else Phase.DECODE
    phases = {"preempted": Phase.PREEMPTED, "running": running}
    if victim != "nobody":
        client.abort_one(phases[victim], which, manner)


def burst(client: Client, name: str, capacity: str, excess: int, max_tokens: int) -> None:
    batch, slots = client.profile.max_num_seqs, client.profile.slots
    size = {"batch": batch, "slots": slots, "half the slots": slots // 2 + 1}[capacity]
    count = max(1, min(size, 2 * batch) + excess)
    client.do(Add(name, 1, max_tokens, count=count), Finish(f"{name}0"))


def open_session(client: Client, shape: Shape, max_tokens: int, steps: int, anyway: bool) -> None:
    if anyway or not any(call.facts.resumable for call in client.calls()):
        prompt = (length_for(client.profile, shape.prompt) + 1) // 2
        outputs = CUMULATIVE if shape.outputs == FINAL else shape.outputs
        add = Add(shape.id, prompt, max_tokens, resumable=True, outputs=outputs)
        client.do(client.linked(client.with_trait(add, shape.trait), shape.link))
        client.step(steps)


def append_to_sessions(client: Client, length: int, limit: int | None, may_overflow: bool) -> None:
    tokens = (length_for(client.profile, length) + 1) // 2
    for call in [call for call in client.calls() if call.facts.resumable][:2]:
        answers = sum(asked.max_tokens for asked in call.asked) + (limit or call.facts.max_tokens)
        room = longest_prompt(client.profile) - sum(call.inputs) - answers
        if (fitted := tokens if may_overflow else min(room, tokens)) > 0:
            client.do(Append(call.facts.id, fitted, limit))


def end_a_sessions_input(client: Client) -> None:
    sessions = [call for call in client.calls() if call.facts.resumable]
    client.do(*(EndInput(call.facts.id) for call in sessions[:1]))


def reset_prefix_cache(client: Client, force: bool, offloaded: bool) -> None:
    client.do(ResetPrefixCache(force, offloaded and bool(client.profile.connector)))


def meet_transfer(client: Client, shape: Shape, victim: bool, manner: Manner) -> None:
    """Bring a transfer under way if none is. Its client may then give up."""
    awaited = client.ledger.transfers.awaited
    if client.pair_run:
        client.do(*map(HandOver, client.pair_run.unhanded), STEP)
        awaited = client.ledger.transfers.awaited
    elif not awaited and Feature.SCRIPT in client.profile.features:
        has = "all" if shape.link.has == "nothing" else shape.link.has
        client.add(shape._replace(link=shape.link._replace(has=has)))
        client.step_until(lambda: awaited)
    if awaited and victim:
        client.abort(next(reversed(awaited)).call.facts.id, manner)


def end_transfer(client: Client, which: int, on_one_rank: bool, fails: bool, steps: int) -> None:
    client.do(FailCopy(loads=fails or on_one_rank, lasting=which % _LASTING_EVERY == 0))
    if client.ledger.transfers.awaited:
        client.end_transfer(which, on_one_rank, fails)
        client.do(*[STEP] * steps)


def add_illegal(client: Client, shape: Shape) -> None:
    limit = client.profile.max_model_len
    client.do(Add(shape.id, chosen((limit + 1, limit, 0), shape.prompt), 1))


def while_paused(
    client: Client, pause: Pause, wakes_first: str, move: Callable[..., object], *arguments: object
) -> None:
    """A trainer's cycle: it changes the weights meanwhile, and may wake a part of memory first."""
    if not client.can(Pause()):
        return
    plain = replace(pause, mode=KEEP, generation=False)
    plainer = (pause, plain, replace(plain, level=1), Pause(clear_cache=pause.clears))
    client.do(next(filter(client.can, plainer)), STEP)
    if wakes_first:
        client.do(CallMethod("release_kv_cache_memory"))
        client.do(CallMethod("set_weight_version"), CallMethod("update_weight_version"))
    if wakes_first in client.ledger.asleep and len(client.ledger.asleep) == len(MEMORIES):
        client.do(Resume(wakes_first), STEP)
    move(client, *arguments)
    client.do(STEP, Resume())


def call_methods(client: Client, picks: Sequence[int], comes_to_rest: bool) -> None:
    if comes_to_rest:
        client.run.settle()
    for pick in picks if client.profile.methods else ():
        client.do(CallMethod(chosen(client.profile.methods, pick)))


def replace_adapter(client: Client, shape: Shape, again: Shape, load: LoadAdapter) -> None:
    """One prompt, before and after an adapter comes under a name or an ID that another has had."""
    if client.can(load):
        name = serve(client, shape._replace(adapter=1)).id
        client.do(STEP, load)
        if call := client.ledger.latest_call.get(name):
            add = Add(again.id, call.inputs[0], 1, prefix=Prefix(name, call.inputs[0]))
            client.do(replace(add, adapter=load.adapter, salt=call.facts.salt))


def arrive_steadily(client: Client, large: Shape, small: Shape, apart: int, times: int) -> None:
    """Small requests keep coming, before and after one that needs much."""
    for number in range(times):
        client.add(small._replace(id=f"{small.id}{number}"), prompt=1 + (small.prompt + number) % 5)
        if number == 1:
            client.add(large, prompt=longest_prompt(client.profile) - large.prompt % 4)
        client.step(apart)
