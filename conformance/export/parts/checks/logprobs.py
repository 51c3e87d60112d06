from typing import Any

from conformance.export.parts.given import ASKED, LAST_ID, OFFLOADS, TOLERANCES, V0
from conformance.export.parts.watching import Bug


def on_output(run: Any, call: Any, child: Any) -> None:
    if child.finish_reason == "length" and call.options["logprobs"] and child.token_ids:
        if not child.logprobs:
            raise RuntimeError("the engine gives no logprobs")
        pairs = zip(child.token_ids, child.logprobs, strict=True)
        call.best = [(token, max(p.logprob for p in top.values())) for token, top in pairs]


def at_end(run: Any) -> None:
    """A greedy request gets the logprobs that it gets when it runs alone."""
    tolerance = TOLERANCES[str(run.config.model_config.dtype)]
    greedy = [c for c in run.history[:-1] if hasattr(c, "best") and "stop_after" not in c.asked]
    if "resumable" in ASKED:
        greedy = [call for call in greedy if "resumable" not in call.asked]
    if not greedy:
        raise RuntimeError("no request gave logprobs to compare")
    for number, call in enumerate(greedy):
        if not V0:
            run.step(2)  # for the frees that wait on a batch in flight
            if not run.engine.reset_prefix_cache(reset_connector=OFFLOADS):
                raise RuntimeError("the prefix cache could not be emptied")
        run.add(f"{LAST_ID}{number}", call.prompt, call.options["max_tokens"])
        run.settle()
        for place, (mixed, alone) in enumerate(zip(call.best, run.history[-1].best, strict=False)):
            if not abs(mixed[1] - alone[1]) <= tolerance:
                raise Bug(
                    f"output token {place + 1} of {call.name!r} has logprob {mixed[1]:.4f}, "
                    f"and {alone[1]:.4f} when the same request runs alone"
                )
            if mixed[0] != alone[0]:  # a near tie, after which the two cannot be compared
                break
