"""Beside the engine: a client that fits shapes to it, and steers it into a wanted state."""

from collections.abc import Callable
from dataclasses import replace

from conformance.check.requests import Call, Phase
from conformance.errors import BadInput
from conformance.observation.facts import CUMULATIVE, FINAL, Embeds, decoded, encoded
from conformance.observation.profile import Feature
from conformance.run.fatal_calls import situations_of
from conformance.run.pair import PairRun
from conformance.run.ranks import RanksRun
from conformance.run.run import Run, needs
from conformance.search import routes
from conformance.search.shapes import (
    Asks,
    Begins,
    Children,
    Constrained,
    Converses,
    HangsUp,
    Link,
    Manner,
    NeverReads,
    Penalized,
    ReusesId,
    Salted,
    Shape,
    Stops,
    Trait,
    chosen,
    embeds_for,
    images_for,
    length_for,
    longest_prompt,
    max_tokens_for,
    remote_for,
)
from conformance.trace.contradictions import refuse_contradictions
from conformance.trace.ops import (
    STEP,
    Abort,
    Add,
    Append,
    CallMethod,
    Compile,
    EndInput,
    Op,
    Prefix,
    Read,
    Release,
    Step,
    StepPrefill,
    Transfer,
)

_STEERING_STEPS, _SLOW_SHARE = 16, 0.05
_FAILING_SHARE = 0.2  # of the grammars that come over HTTP
_STEPS_BETWEEN_TRANSFERS = 3
_AHEAD_SHARE, _BALANCED_SHARE = 0.1, 0.3  # of the operations on data-parallel ranks


def _embeds_beginning_as(earlier: Add, add: Add, differs: bool) -> tuple[Embeds, ...]:
    assert add.prefix
    embeds = earlier.with_prompt(min(add.prefix.tokens, earlier.prompt)).embeds
    if earlier.has_no_text and (end := embeds[-1].end) < add.prompt:
        embeds += (Embeds(add.prompt, end, add.prompt - end),)
    return (*(replace(first, id=first.id + differs) for first in embeds[:1]), *embeds[1:])


def _as_session(add: Add, how: Converses) -> Add:
    outputs = CUMULATIVE if add.outputs == FINAL else add.outputs
    return replace(add, resumable=True, outputs=outputs, stop_after=2 if how.stops else None)


class Client:
    def __init__(self, run: Run) -> None:
        self.run, self.profile, self.ledger = run, run.profile, run.ledger
        self.pair_run = run if isinstance(run, PairRun) else None

    def can(self, op: Op) -> bool:
        has_method = type(op) is not CallMethod or op.method in self.profile.methods
        return has_method and self.profile.features.issuperset(needs(op))

    def do(self, *ops: Op) -> None:
        for op in ops:
            if not self.can(op) or self.run.stopped:
                continue
            if isinstance(self.run, RanksRun):
                op = self._among_ranks(self.run, op)
            situations, hazards = situations_of(self.ledger, op), self.run.hazards
            if not hazards.avoided.isdisjoint(situations):
                self.run.reached["calls left out, to go on past a bug"] += 1
                continue
            self.run.apply(op)
            hazards.risked += [(each, self.run.stopped) for each in situations]

    def _among_ranks(self, run: RanksRun, op: Op) -> Op:
        """Most of a move's requests go to one rank, so that it fills a pool and hits a cache."""
        random = run.focus.random if run.focus else None
        if random and random.random() < _AHEAD_SHARE:
            run.apply(Step(rank=random.randrange(run.profile.ranks)))
        is_balanced = random and random.random() < _BALANCED_SHARE
        if type(op) is Add and op.rank is None and not is_balanced:
            return replace(op, rank=run.ranks.ledgers.index(self.ledger))
        return op

    def step(self, times: int) -> None:
        """Step while there is work. Steps with nothing to do have rules of their own."""
        for _ in range(times):
            if self._has_work():
                self._step(STEP)

    def step_until(self, condition: Callable[[], object], step: Step = STEP) -> None:
        for _ in range(_STEERING_STEPS):
            if condition() or not self._has_work():
                return
            self._step(step)

    def _step(self, step: Step) -> None:
        """Now and then the oldest transfer ends, so that every move gets on."""
        if self.ledger.transfers.awaited and not self.ledger.decisions % _STEPS_BETWEEN_TRANSFERS:
            self.end_transfer(0, on_one_rank=False, fails=False)
        if self._is_prefilling():
            self.run.apply(StepPrefill())
        self.run.apply(step)

    def end_transfer(self, which: int, on_one_rank: bool, fails: bool) -> None:
        if self.pair_run:
            if copying := list(self.pair_run.pair.copying):
                self.do(Transfer(chosen(copying, which), fails=fails))
        elif awaited := list(self.ledger.transfers.awaited.items()):
            request, ranks = chosen(awaited, which)
            rank = chosen(sorted(ranks), which) if on_one_rank and len(ranks) > 1 else None
            self.do(Transfer(request.call.facts.id, rank, fails))

    def calls(self, phase: Phase | None = None) -> list[Call]:
        """Those with a request in this phase; with none given, all that are live."""
        if phase is Phase.ENDED:
            latest, client_of = self.ledger.latest_call.items(), self.run.client_of
            return [c for name, c in latest if name == client_of(c) and not self.is_open(name)]
        live = self.ledger.in_phase[phase] if phase else self.ledger.live()
        return [call for call in dict.fromkeys([r.call for r in live]) if call.is_open]

    def live_ids(self) -> list[str]:
        return list(map(self.run.client_of, self.calls()))

    def is_open(self, name: str) -> bool:
        return self.run.ledger_of(name).is_in_use(name)

    def tokens_in(self, blocks: int, blocks_for_a_state: int) -> int:
        """About how long a request so many blocks could hold."""
        block, caches = self.profile.block_size, self.ledger.caches
        shares = [block / cache.block_size for cache in caches if cache.grows]
        for_states = (len(caches) - len(shares)) * blocks_for_a_state
        return int((blocks - for_states) // (sum(shares) or 1)) * block

    def free_tokens(self) -> int:
        """The same for the blocks that are free now."""
        if not any(cache.grows for cache in self.ledger.caches):
            return longest_prompt(self.profile)
        held = self.ledger.snapshot.blocks.held
        return self.tokens_in(self.profile.blocks - held - 1, 1 + self.profile.lookahead)

    def abort_one(self, phase: Phase | None, which: int, manner: Manner) -> str | None:
        if not (calls := self.calls(phase)):
            return None
        self.abort(name := self.run.client_of(chosen(calls[::-1], which)), manner)
        return name

    def abort(self, name: str, manner: Manner) -> None:
        racing = Abort(name, *manner)
        if self.run.focus and manner.hang_up and Feature.STREAMS in self.profile.features:
            racing = replace(racing, slow_send=self.run.focus.random.random() < _SLOW_SHARE)
        self.do(racing if self.can(racing) else Abort(name))

    def add(
        self, shape: Shape, *, like: str = "", prompt: int | None = None, max_tokens: int = 0
    ) -> Add:
        """Add a request of this shape, but for what is given. It may begin `like` that request."""
        profile = self.profile
        shape, more = self.run.focus.applied_to(shape) if self.run.focus else (shape, [])
        prompt = length_for(profile, shape.prompt) if prompt is None else prompt
        prompt = max(1, min(prompt, longest_prompt(profile)))
        add = Add(
            shape.id,
            prompt,
            max_tokens or max_tokens_for(profile, prompt, shape.output),
            priority=shape.priority if Feature.PRIORITY in profile.features else 0,
            outputs=shape.outputs if Feature.OUTPUT_KINDS in profile.features else CUMULATIVE,
            adapter=shape.adapter if Feature.ADAPTERS in profile.features else 0,
            reports_hits=Feature.CACHE_EVENTS in profile.features and shape.output % 3 > 0,
        )
        if Feature.IMAGES in profile.features:
            add = replace(add, images=tuple(images_for(profile, shape.pictures)))
        elif Feature.EMBEDS in profile.features:
            add = replace(add, embeds=embeds_for(profile, shape.pictures, prompt))
        if profile.pools:
            add = replace(add, max_tokens=1, per_token=shape.outputs != CUMULATIVE)
        if (
            isinstance(shape.trait, Converses)
            and self.can(replace(add, resumable=True, stop_after=1))
            and not (add.insets or profile.pools)
        ):
            return self._converse(add, shape.trait, shape.link)
        add, grammar = self.with_trait(add, shape.trait, like), shape.trait
        session = next((each for each in more if isinstance(each, Converses)), None)
        for trait in more:
            if (
                session
                and trait is session
                and self._is_lawful(as_session := _as_session(add, session))
            ):
                return self._converse(as_session, session, shape.link)
            if self._is_lawful(richer := self.with_trait(add, trait)):
                add, grammar = richer, trait if isinstance(trait, Constrained) else grammar
        if add.insets:
            add = add.with_prompt(add.prompt)
            while not profile.admits_images(add.images):
                add = replace(add, images=add.images[:-1])
        add = self.linked(add, shape.link)
        ways = self.run.focus.on_its_way(add, profile) if self.run.focus else ()
        self.do(add := next(filter(self._is_lawful, ways), add))
        if add.held_at:
            self._end_hold(add.id)
        if add.needs_http:
            self._compile(0, fails=self.run.focus.random.random() < _FAILING_SHARE)
        if add.prefill and profile.pairing:
            self.do(*routes.operations(add.id, shape.link.route, profile.pairing.lease))
        if add.grammar and isinstance(grammar, Constrained):
            self._compile(*grammar)
        return add

    def _end_hold(self, name: str) -> None:
        """Now, after a while, or not until the drain."""
        random = self.run.focus.random
        self.step(random.choice((0, 0, 1, 3)))
        hang_up = Abort(name, hang_up=True)
        self.do(*random.choice(([hang_up], [hang_up], [Release(name)], [])))

    def _is_lawful(self, add: Add) -> bool:
        try:
            refuse_contradictions(add)
        except BadInput:
            return False
        return self.can(add)

    def _converse(self, whole: Add, how: Converses, link: Link) -> Add:
        """Inputs and answers that are together about as long as that request."""
        answer = min(whole.max_tokens, 4)
        tokens = whole.prompt - answer * (how.inputs - 1)
        first = max(1, tokens * how.first_share // 4)
        outputs = CUMULATIVE if whole.outputs == FINAL else whole.outputs
        add = replace(whole.with_prompt(first), max_tokens=answer, resumable=True, outputs=outputs)
        add = self.linked(replace(add, stop_after=max(1, answer - 1) if how.stops else None), link)
        later = (tokens - first) // (how.inputs - 1)
        self.do(add, *[Append(add.id, later)] * (how.inputs - 1) * (later > 0), EndInput(add.id))
        return add

    def linked(self, add: Add, link: Link) -> Add:
        if self.pair_run and link.route.is_prefilled and not (add.n > 1 or add.insets):
            return replace(add, prefill=True)
        has_script = {Feature.SCRIPT, Feature.SAMPLING} <= self.profile.features
        if not has_script or self.ledger.rejects_adds:
            return add
        add = replace(add, unsure=link.unsure, sends=link.sends)
        if remote := remote_for(self.profile, add.prompt, link):
            return replace(add, remote=remote, load=link.load, bad_block=link.bad_block)
        return add

    def _compile(self, after_steps: int | None, fails: bool) -> None:
        """The latest first, so that grammars are not ready in the order that they came."""
        if after_steps is not None:
            self.do(*[STEP] * after_steps)
            clients = map(self.run.client_of, self.calls(Phase.COMPILING)[::-1])
            self.do(*(Compile(name, fails) for name in dict.fromkeys(clients)))

    def with_trait(self, add: Add, trait: Trait, like: str = "") -> Add:
        """As far as the engine, and what has happened on it, allow."""
        match trait:
            case Stops() | Children() if self.profile.pools:
                return add
            case Stops(position, on):
                late = replace(add, stop_after=1 + position % add.max_tokens)
                drawn = late if add.resumable else replace(late, stop_on=on)
                return next(filter(self.can, (drawn, late)), replace(add, stop_after=1))
            case Constrained() if Feature.TEXT in self.profile.features and not add.resumable:
                return replace(add, grammar=True)
            # Only a runner that computes does anything with them.
            case Penalized() if {Feature.PENALTIES, Feature.LOGPROBS} <= self.profile.features:
                return replace(add, penalties=True)
            case Salted(salt):
                return replace(add, salt=salt)
            case Asks(params):
                return replace(add, params=encoded({**decoded(add.params), **decoded(params)}))
            case NeverReads() if self.can(Read(add.id)):
                return replace(add, reads=False)
            # A session can have neither. Its stream lasts longest, so it reads late in their place.
            case Constrained() | Children() if add.resumable and self.can(Read(add.id)):
                return replace(add, reads=False)
            case HangsUp(turns, slow_send) if self.can(Read(add.id)):
                return replace(add, hang_up_after=turns, slow_send=slow_send)
            case Children(n) if not add.resumable:
                return replace(add, n=min(n, self.profile.max_num_seqs))
            case ReusesId(which) if ended := self.calls(Phase.ENDED):
                return replace(add, id=chosen(ended[::-1], which).facts.id)
            case Begins(recency) if latest := self.ledger.calls[:-4:-1]:
                call = self.ledger.latest_call.get(like) or chosen(latest, recency)
                return self._beginning_as(call, add, trait)
            case _:
                return add

    def _beginning_as(self, call: Call, add: Add, how: Begins) -> Add:
        tokens = {
            "its prompt": call.inputs[0],
            "all of mine": add.prompt,
            "half its prompt": call.inputs[0] // 2 + 1,
            "its prompt and answer": call.inputs[0] + call.facts.max_tokens,
        }[how.sharing]
        prompt = min(max(add.prompt, tokens + how.at_least_one_more), longest_prompt(self.profile))
        prefix = Prefix(self.run.client_of(call), min(tokens, prompt))
        add = replace(add, prompt=prompt, prefix=prefix, salt=call.facts.salt)
        if how.skips_cache and Feature.CACHE_SKIP in self.profile.features and not add.resumable:
            add = replace(add, skips_cache=True)
        if call.facts.images and not add.resumable:
            add = replace(add, images=call.facts.images)
        if call.facts.embeds and not add.resumable:
            add = replace(
                add, embeds=_embeds_beginning_as(self.run.adds[call], add, how.with_another_key)
            )
        if not how.with_another_key or (call.facts.embeds and add.embeds):
            return replace(add, adapter=call.facts.adapter)
        if add.images:
            first, *rest = add.images
            others = (replace(first, id=first.id + 1), *rest)
            return replace(add, adapter=call.facts.adapter, images=others)
        if add.adapter == call.facts.adapter and Feature.SALT in self.profile.features:
            return replace(add, salt=add.salt + 1)
        return add

    def _has_work(self) -> bool:
        has_work = bool(self.ledger.runnable) or self._is_prefilling()
        return has_work and not (self.run.stopped or self.ledger.paused)

    def _is_prefilling(self) -> bool:
        prefill = self.pair_run.pair.prefill if self.pair_run else None
        return bool(prefill and (prefill.runnable or prefill.is_transferring))
