from typing import Any

from conformance.export.parts.watching import Bug


def on_output(run: Any, call: Any, child: Any) -> None:
    """A greedy request's logprobs include the token that it chose."""
    if child.finish_reason and call.options["logprobs"]:
        for chosen, top in zip(child.token_ids, child.logprobs, strict=True):
            if chosen not in top:
                raise Bug(f"{call.name!r} chose token {chosen}, and got logprobs for {list(top)}")
