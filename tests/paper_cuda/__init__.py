"""The `gpu` backend on vLLM's own CUDA platform class, in float16, with the stand-in kernels.

So vLLM takes its CUDA branches and applies CUDA's rules to the settings. Nothing runs on a device,
and nothing is compiled or captured, whatever the settings ask for.
"""

import shlex
from pathlib import Path

from conformance.process.supervisor.supervised import SupervisedEngine, Target
from conformance.releases.environments import CACHE_VARIABLE
from tests.harness import python_of


def interpreter(version, folder):
    """It adds a line to `folder/engines` for each engine, with the process that started it."""
    python = folder / "envs" / version / "bin" / "python"
    python.parent.mkdir(parents=True)
    words = [str(python_of(version)), "-P", str(Path(__file__).with_name("prelude.py"))]
    python.write_text(f'#!/bin/sh\nexec {shlex.join([*words, str(folder / "engines")])} "$@"\n')
    python.chmod(0o755)
    (python.parents[1] / "ready").touch()
    return python


def environment(version, folder):
    """Under this, a command that names the release gets it."""
    interpreter(version, folder)
    return {CACHE_VARIABLE: str(folder)}


def engine(version, folder):
    return SupervisedEngine(Target("gpu", interpreter(version, folder)))


def starts(folder):
    return (folder / "engines").read_text().splitlines()


def processes(folder):
    """That have had an engine on the device."""
    return len(set(starts(folder)))
