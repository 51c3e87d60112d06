"""What an invariant reports, and the signature that tells one finding from another."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Signature(NamedTuple):
    invariant: str
    kind: str
    cause: str

    @property
    def ends_the_run(self) -> bool:
        return self.kind in ("exception", "hang", "exit", "memory", "stalled", "livelock")


@dataclass(frozen=True)
class Violation:
    signature: Signature
    message: str
    requests: tuple[str, ...] = ()
    severity: Literal["error", "warning"] = "error"
    detail: str = ""

    @property
    def spoils_the_run(self) -> bool:
        """Whether what comes after it could be its aftermath."""
        invariant, kind, _ = self.signature
        is_of_words = invariant == "response-contract" and kind not in (
            "not-aborted",
            "never-ended",
        )
        return self.severity == "error" and invariant != "accounting" and not is_of_words


class ViolationFilter:
    """A leak stays wrong at every later transition, and is one leak still."""

    def __init__(self) -> None:
        self.signatures: dict[Signature, set[tuple[str, ...]]] = {}  # and about which requests

    def only_new(self, violations: Iterable[Violation]) -> list[Violation]:
        new = []
        for violation in violations:
            about = self.signatures.setdefault(violation.signature, set())
            if violation.requests not in about:
                about.add(violation.requests)
                new.append(violation)
        return new
