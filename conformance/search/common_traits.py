"""What the requests of one example have in common.

Drawn one by one, two requests are seldom both long, or both sessions. Faults live where they are.
"""

from typing import Literal, NamedTuple

from conformance.search.shapes import PICKS, Link, Picture, Shape, Trait

Size = Literal["any", "longest", "half", "short"]
# The greatest pick of each size. `length_for` spreads the upper half of all picks over all lengths.
_PICK_OF = {"longest": PICKS - 1, "half": PICKS * 13 // 16, "short": PICKS * 5 // 8}
_SPREAD = 10
_EXCEPTION_EVERY = 5


class Theme(NamedTuple):
    size: Size = "any"
    trait: Trait = None
    link: Link | None = None
    pictures: tuple[Picture, ...] | None = None

    def applied_to(self, shape: Shape) -> Shape:
        if (shape.prompt + shape.output) % _EXCEPTION_EVERY == 1:
            return shape
        return shape._replace(
            prompt=shape.prompt
            if self.size == "any"
            else _PICK_OF[self.size] - shape.prompt % _SPREAD,
            trait=shape.trait if self.trait is None else self.trait,
            link=self.link or shape.link,
            pictures=shape.pictures if self.pictures is None else self.pictures,
        )
