"""What the requests of one example are given, besides the shape that each was drawn with."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import get_args

from conformance.drive.surface import Values
from conformance.observation.facts import encoded
from conformance.observation.profile import Feature, Profile
from conformance.search.served import Sending, as_held, as_sent
from conformance.search.shapes import (
    PICKS,
    Asks,
    Children,
    Constrained,
    Converses,
    Gap,
    HangsUp,
    Link,
    Picture,
    ReusesId,
    Salted,
    Shape,
    Stops,
    Trait,
)
from conformance.trace.ops import LOADS, STRING, Add

_SHARE = 0.7  # of the requests, for each feature
_SENT_SHARE, _HELD_SHARE = 0.85, 0.1


@dataclass
class Focus:
    aim: tuple[str, ...]
    params: Sequence[str]  # sets of plain fields, as encoded
    random: Random
    sendings: Sequence[Sending] = ()
    _sent: int = field(default=0, init=False)
    names: list[str] = field(init=False)  # those that the next requests are to have

    def __post_init__(self) -> None:
        self.names = list(self.aim)

    def applied_to(self, shape: Shape) -> tuple[Shape, list[Trait]]:
        """And the traits to give it too, as far as they go together."""
        random, traits = self.random, list[Trait]()
        for name in random.sample(self.names, len(self.names)):
            if random.random() > _SHARE:
                continue
            if name == "adapters":
                shape = shape._replace(adapter=random.choice((1, 1, 2, 3)))
            elif name in ("images", "embeddings") and not shape.pictures:
                gaps = random.choices(get_args(Gap), k=random.choice((1, 2, 2, 3)))
                pictures = tuple(Picture(random.randrange(4), gap) for gap in gaps)
                shape = shape._replace(pictures=pictures)
            elif name == "remote load":
                has = random.choice(("a block", "half", "whole blocks", "all"))
                shape = shape._replace(link=Link(has, random.choice(LOADS)))  # type: ignore[arg-type]
            elif trait := self._trait(name):
                traits.append(trait)
        if self.params and random.random() < _SHARE:
            traits.append(Asks(random.choice(self.params)))
        return shape, traits

    def on_its_way(self, add: Add, profile: Profile) -> Iterator[Add]:
        """How it may be sent, the richest way first."""
        if Feature.STREAMS not in profile.features:
            return
        random = self.random
        if self.sendings and random.random() < _SENT_SHARE:
            self._sent += 1
            add = as_sent(add, self.sendings[self._sent % len(self.sendings)], random, profile)
        if random.random() < _HELD_SHARE:
            yield as_held(add, random)
        yield add

    def _trait(self, name: str) -> Trait:
        random, pick = self.random, self.random.randrange(PICKS)
        if name == "prompt logprobs":
            start = {"prompt_logprob_start": random.choice((1, 4, 9))} if pick % 3 == 0 else {}
            return Asks(encoded({"prompt_logprobs": pick % 4, **start}))
        traits: dict[str, Trait] = {
            "grammar": Constrained(pick % 2, fails=False),
            "stop string": Stops(pick, STRING),
            "stop token": Stops(pick),
            "session": Converses(1 + pick % 3, 2, stops=pick % 2 == 0),
            "parallel sampling": Children(2),
            "abort": HangsUp(1 + pick // 4 % 3, slow_send=True) if pick % 4 == 0 else None,
            "salt": Salted(1),
            "logprobs": Asks(encoded({"logprobs": pick % 4})),
            "reused ID": ReusesId(pick) if pick % 2 else None,
        }
        return traits.get(name)


def draw_params(random: Random, fields: Mapping[str, Values], favoured: frozenset[str]) -> str:
    """One to three plain fields. Those that a change names are drawn most."""
    names = sorted(fields)
    weights = [len(names) if name in favoured else 1 for name in names]
    drawn = random.choices(names, weights, k=random.randint(1, 3)) if names else ()
    return encoded({name: random.choice(fields[name]) for name in drawn})
