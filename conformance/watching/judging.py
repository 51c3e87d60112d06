"""Replay what was recorded, say whether it is a known bug, and shrink it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from conformance.check.violations import Signature
from conformance.errors import BadInput, EngineError
from conformance.findings.results import Finding, KnownEntry, Replay
from conformance.process.supervisor.supervised import SupervisedEngine, Target
from conformance.run.replay import replay
from conformance.triage import replays
from conformance.triage.known import Known, known_for
from conformance.triage.reduce import reduce
from conformance.triage.shrink import NOT_AGAIN
from conformance.triage.where import locate
from conformance.watch import WORKER
from conformance.watching.reports import Case


@dataclass(frozen=True)
class Judge:
    target: Target
    entries: Sequence[KnownEntry]
    uses_fixtures: bool
    assumed: str | None
    shrink_seconds: float

    def judge(self, case: Case, version: str, pulse: Callable[[], None]) -> Finding | None:
        """Changes its finding, and gives its replay's first error. Calls `pulse` meanwhile."""
        finding, why_not = case.finding, "has no record to replay"
        known = known_for(self.assumed or version, self.entries, self.uses_fixtures)
        # Only `cpu` has vLLM's own runner. A model that was served on a GPU is too large for it.
        needs_runner = self.target.backend == "cpu" and case.part == WORKER
        backend = "cpu" if needs_runner else "sim"
        target = replace(self.target, backend=backend, python=self.target.python or case.python)
        first = None
        try:
            if case.traces:
                why_not = f"did not show when its trace was replayed on {backend}"
                with SupervisedEngine(target, pulse) as engine:
                    for done in (replay(engine, trace) for trace in case.traces):
                        found = done.result.findings
                        errors = (replace(f) for f in found if f.violation.spoils_the_run)
                        first = next(errors, first)
                        if again := _same_as(case, found):
                            self._adopt(engine, finding, done, again, known)
                            return first
        except (BadInput, EngineError) as error:
            why_not = f"could not be replayed on {backend}: {str(error).splitlines()[0]}"
        finding.confirmation = why_not
        detail = "\n".join(filter(None, (finding.violation.detail.rstrip(), case.timeline)))
        finding.violation = replace(finding.violation, detail=detail)
        finding.known_as, finding.is_unjudged = known.accepted.get(finding.signature), False
        if alike := known.candidates.get(finding.signature):
            finding.evidence = (
                f"It has the signature of {alike[0]}, which only a replay can confirm."
            )
        return first

    def _adopt(
        self, engine: SupervisedEngine, finding: Finding, done: Replay, again: Finding, known: Known
    ) -> None:
        roots = {each.signature: each for each in done.result.findings}
        replays.judge(engine, done, known, [roots.get(again.follows or again.signature, again)])
        again.seen, again.test, again.first_seen_s = (
            finding.seen,
            finding.test,
            finding.first_seen_s,
        )
        again.count = finding.count
        vars(finding).update(vars(again))
        finding.needs_drain = True
        impact, needs = finding.impact, finding.needs
        reduce(engine, finding, {}, self.shrink_seconds)
        if finding.known_as:
            finding.impact, finding.needs = impact, needs
        if finding.confirmation == NOT_AGAIN:
            finding.confirmation = "replays only after another error, and so was not shrunk"
        locate(engine, finding)


def _same_as(case: Case, found: list[Finding]) -> Finding | None:
    """A worker cannot tell how a request has ended, so its causes may differ from a replay's."""
    signature = case.finding.signature
    alike = [each for each in found if _roughly(each.signature) == _roughly(signature)]
    same = [each for each in alike if each.signature == signature]
    return next(iter(same or (alike if case.part == WORKER else [])), None)


def _roughly(signature: Signature) -> tuple[str, ...]:
    """A cause that is about a pool begins with that pool's name."""
    pool, is_named, _ = signature.cause.partition(", ")
    return signature.invariant, signature.kind, pool if is_named else ""
