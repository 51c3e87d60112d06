"""Beside the engine: bring the features that an example aims at to work on the same requests."""

from collections.abc import Callable, Iterator
from itertools import count

from conformance.check.requests import Phase
from conformance.observation.calls import MEMORIES, PAUSE_MODES
from conformance.observation.facts import OUTPUT_KINDS
from conformance.search import features, moves
from conformance.search.client import Client
from conformance.search.focus import Focus
from conformance.search.shapes import PICKS, Begins, Manner, Shape, longest_prompt
from conformance.trace.ops import FailCopy, Finish, Pause, ResetPrefixCache, Step

_OF_REUSE = {"prefix hit", "hit inside a block", "offloading"}
_ROUNDS, _STEPS_TO_STORE = 3, 4


def set_focus(client: Client, focus: Focus) -> None:
    client.run.focus = focus


def bring_together(client: Client) -> None:
    """A later round is for what the earlier ones did not bring to work."""
    focus: Focus = client.run.focus
    names = (f"met{number}" for number in count(1))
    for _ in range(_ROUNDS):
        if client.run.stopped or not focus.names:
            break
        _Round(client, focus, names).play()
        at_work = features.at_work(client.profile, client.run.reached)
        focus.names = [name for name in focus.aim if name not in at_work]
    focus.names = list(focus.aim)


class _Round:
    def __init__(self, client: Client, focus: Focus, names: Iterator[str]) -> None:
        self._client, self._wanted, self._random = client, set(focus.names), focus.random
        self._names = names

    def play(self) -> None:
        client, wanted, random = self._client, self._wanted, self._random
        first = self._serve_first() if wanted & _OF_REUSE or "reused ID" in wanted else ""
        if "failed transfer" in wanted:
            client.do(FailCopy(loads=bool(first), lasting=random.random() < 0.3))
        rivals = random.choice((2, 2, 3))
        for place in range(rivals):
            self._add(first, rivals, place)
            client.step(random.choice((0, 1, 1, 2)))
        if "preemption" in wanted:
            client.step_until(lambda: client.calls(Phase.PREEMPTED))
        disturbances: dict[str, Callable[[], object]] = {
            "failed transfer": self._fail,
            "abort": lambda: client.abort_one(None, random.randrange(PICKS), self._manner()),
            "reset": lambda: moves.reset_prefix_cache(
                client, *(random.random() < 0.5 for _ in "ab")
            ),
            "pause": lambda: self._pause(Pause(random.choice(PAUSE_MODES), random.random() < 0.4)),
            "sleep": lambda: self._pause(Pause(random.choice(PAUSE_MODES), sleep=True)),
        }
        for name in random.sample(list(disturbances), len(disturbances)):
            if name in wanted:
                client.step(random.choice((0, 1, 2, 3)))
                disturbances[name]()
        client.step(random.choice((2, 4, 8)))

    def _shape(self, priority: int = 0) -> Shape:
        random = self._random
        picks = random.randrange(PICKS), random.randrange(PICKS)
        return Shape(*picks, priority, random.choice(OUTPUT_KINDS), id=next(self._names))

    def _manner(self) -> Manner:
        return Manner(self._random.random() < 0.5, self._random.random() < 0.3)

    def _serve_first(self) -> str:
        client, block = self._client, self._client.profile.block_size
        most = min(client.free_tokens() // 2 + block, longest_prompt(client.profile) - 3)
        prompt = self._random.randint(min(2 * block + 1, most), max(most, 1))
        add = client.add(self._shape(), prompt=prompt, max_tokens=self._random.choice((1, 2, 3)))
        client.do(Finish(add.id))
        if "offloading" in self._wanted:
            client.do(Step(_STEPS_TO_STORE), ResetPrefixCache())
        return add.id

    def _add(self, like: str, rivals: int, place: int) -> None:
        client, wanted, random = self._client, self._wanted, self._random
        profile, shape = client.profile, self._shape(rivals - place)
        prompt, answer, block = None, 0, profile.block_size
        if "preemption" in wanted:
            share = client.tokens_in(profile.blocks // rivals, 2)
            prompt, answer = max(block, share) - random.randrange(3), min(block + 3, 16)
        elif wanted & {"chunked prefill", "local attention"}:
            prompt = longest_prompt(profile) - random.randint(2, 2 * block)
        if wanted & {"speculation", "draft head", "abort"}:
            answer = max(answer, random.randint(4, 8))
        if like and (place == 0 or random.random() < 0.6):
            sharing = random.choice(
                ("its prompt", "its prompt", "its prompt and answer", "all of mine")
            )
            shape = shape._replace(trait=Begins(0, sharing, random.random() < 0.7))  # type: ignore[arg-type]
        client.add(shape, like=like, prompt=prompt, max_tokens=answer)

    def _fail(self) -> None:
        client = self._client
        client.step_until(lambda: client.ledger.transfers.awaited)
        client.end_transfer(self._random.randrange(PICKS), on_one_rank=False, fails=True)

    def _pause(self, pause: Pause) -> None:
        wakes = self._random.choice(("", *MEMORIES))
        moves.while_paused(self._client, pause, wakes, Client.add, self._shape())
