"""A plugin as the first release's manual has it. It must go on working as it is."""

from hypothesis import strategies as st
from hypothesis.stateful import rule

from conformance.api import Machine, invariant, use_machine


@invariant("x-preempted-holds-nothing")
def preempted_holds_nothing(transition):
    for request in transition.requests:
        if request.phase == "preempted" and request.held.get("cache blocks"):
            yield "kept", f"{request.id} is preempted and still holds blocks"


@invariant("x-twins-run")
def twins_run(transition):
    twins = [each for each in transition.requests if each.id.startswith("twin") and each.computed]
    if twins and transition.pools and transition.sort == "step":
        yield "seen", f"{twins[0].id} ran, with {len(transition.pending)} pending"


@use_machine
class MyMachine(Machine):
    @rule(blocks=st.integers(1, 2))
    def add_whole_blocks(self, blocks):
        prompt = min(blocks * self.block_size, self.max_model_len - 1)
        self.do("add", id="twin" + self.new_id(), prompt=prompt, max_tokens=2)
        self.do("step")

    @rule(which=st.integers(0, 9))
    def abort_any(self, which):
        if live := self.live_ids():
            self.do("abort", id=live[which % len(live)])
