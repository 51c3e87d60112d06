"""The `gpu` backend's own branches, with the stand-in device passed off as an accelerator.

This shows that the path runs, and says nothing of a real device.
"""

import shlex
from pathlib import Path

import psutil
import pytest

from conformance.engines.supervised import SupervisedEngine, Target
from conformance.machines.search import Plan
from conformance.observation import Setup
from conformance.suite.devices import device_turn
from tests.harness import Counted, known_on, python_of

PRELUDE = """
import sys
sys.path.insert(0, {root!r})
from conformance.backends import accelerator, cpu_{generation} as device, models
from conformance.engines.keeper import serve
device.install()
accelerator.why_none = lambda: None
sizes = models.sizes_on_device
models.sizes_on_device = lambda *given: {{**device.ENGINE_ARGS, **sizes(*given)}}
serve(*map(int, sys.argv[-2:]))
"""


@pytest.mark.parametrize(("version", "generation"), [("0.5.3", "v0"), ("0.34.0", "v1")])
def test_the_model_loads_once_for_many_examples(tmp_path, version, generation):
    prelude = PRELUDE.format(root=str(Path(__file__).parents[1]), generation=generation)
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\nexec {shlex.join([str(python_of(version)), "-c", prelude])} "$@"'
    )
    python.chmod(0o755)
    before = set(psutil.Process().children())

    with SupervisedEngine(Target("gpu", python)) as engine:
        plan = Plan("jamba", 3600, 1, front="sync", known=known_on(version))
        result = Counted(engine, plan, 8).run()
        assert (result.backend, result.reached["engines started"]) == ("gpu", 2)
        assert [finding.signature for finding in result.findings if not finding.known_as] == []

        with device_turn(engine):
            engine.start(Setup("jamba", "sync", {}))
            assert engine.profile.blocks == 1024
        assert set(psutil.Process().children()) == before
