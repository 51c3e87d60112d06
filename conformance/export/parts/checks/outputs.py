from typing import Any

from conformance.export.parts.given import CAUSE, KIND
from conformance.export.parts.watching import Bug

if KIND == "stray-output":

    def on_any_output(run: Any, output: Any) -> None:
        if output.request_id not in run.calls:
            raise Bug(f"an output came for {output.request_id!r}, which was never added")

elif KIND == "never-ended":

    def at_end(run: Any) -> None:
        if waiting := [call.name for call in run.history[:-1] if call.open]:
            raise Bug(f"the engine has no work left, but {waiting} never got a finished output")

else:

    def on_output(run: Any, call: Any, child: Any) -> None:
        tokens = list(child.token_ids)
        if KIND == "late-output":
            if not call.open and child.finish_reason != "abort":
                raise Bug(f"{call.name!r} got another output after it had finished or been aborted")
        elif KIND == "rewritten":
            if child.index == 0 and tokens[: len(call.tokens)] != call.tokens:
                raise Bug(f"{call.name!r} had the output {call.tokens}, and then {tokens}")
        else:
            due = call.asked.get("stop_after", call.options["max_tokens"])
            reason = "stop" if "stop_after" in call.asked else "length"
            room = run.config.model_config.max_model_len - len(call.prompt)
            if CAUSE.endswith("too long"):
                is_wrong = len(tokens) > min(due, max(room, 0) + 1)
            elif CAUSE.endswith("wrong reason"):
                is_wrong = len(tokens) == due < room and child.finish_reason != reason
            else:
                is_wrong = child.finish_reason and len(tokens) < min(due, room)
            if is_wrong and call.open and "resumable" not in call.asked:
                raise Bug(
                    f"{call.name!r} has {len(tokens)} tokens and finish_reason "
                    f"{child.finish_reason!r}, but should end after {due} with {reason!r} "
                    f"(max_model_len leaves room for {room})"
                )
