from typing import Any

from conformance.export.parts.watching import Bug


def on_stall(run: Any) -> None:
    """While there is work left, some request should get a token sooner or later."""
    stuck = [call.name for call in run.calls.values() if call.open]
    raise Bug(f"{stuck} can never finish: {run.quiet_steps} steps gave no token and no error")
