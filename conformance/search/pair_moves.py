"""Beside the engine: what goes wrong between a prefill and a decode engine."""

from typing import Literal

from conformance.search.client import Client
from conformance.search.shapes import chosen
from conformance.trace.ops import (
    STEP,
    AbortPrefill,
    DelayMessages,
    DeliverMessages,
    HandOver,
    StepPrefill,
    Wait,
)

Mishap = Literal["none", "abort", "delay", "loss", "wait", "silence"]


def meet_mishap(client: Client, name: str, steps_before: int, mishap: Mishap, which: int) -> None:
    """While that request is on its way. Every request that is left behind then goes on."""
    assert client.profile.pairing and client.pair_run
    lease = client.profile.pairing.lease
    wait = Wait(chosen((lease // 3 + 1, lease - lease // 5, lease + 2, lease + 2), which))
    client.do(*(StepPrefill(), STEP) * steps_before)
    if mishap == "abort":
        client.do(AbortPrefill(name))
    elif mishap == "wait":
        client.do(wait)
    elif mishap != "none":
        client.do(DelayMessages(), wait if mishap == "silence" else STEP)
    client.do(*map(HandOver, client.pair_run.unhanded))
    if mishap in ("loss", "silence"):
        client.do(StepPrefill(), STEP, DeliverMessages(lost=mishap == "loss" or which % 3 == 0))
