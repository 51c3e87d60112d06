"""What an invariant reports, and the signature that tells one finding from another."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from conformance.trace.model import Expect


class Signature(NamedTuple):
    invariant: str
    kind: str
    cause: str

    @property
    def ends_the_run(self) -> bool:
        return self.kind in ("exception", "hang", "exit", "memory", "stalled", "livelock")

    def matches(self, expect: Expect) -> bool:
        wanted = (expect.invariant, expect.kind, expect.cause)
        return all(want in (None, have) for want, have in zip(wanted, self, strict=True))


@dataclass(frozen=True)
class Violation:
    signature: Signature
    message: str
    requests: tuple[str, ...] = ()
    severity: Literal["error", "warning"] = "error"
    detail: str = ""
