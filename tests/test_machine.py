"""The machine's draws, with no engine: its moves are only written down."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from random import Random
from types import SimpleNamespace

import conformance
from conformance.search.examples import generate_ahead
from conformance.search.machine import Lifecycle


def moves_for(seed, examples):
    actions = []
    runs = iter([SimpleNamespace(queue=actions.append, send_ahead=lambda: None)] * examples)
    generate_ahead(Lifecycle, lambda: next(runs, None), Random(seed))
    moves = [(action.args[0].__name__, action.args[1]) for action in actions]
    return [(name, [each for each in given if not callable(each)]) for name, given in moves]


def test_a_seed_gives_the_same_moves_in_another_installation(tmp_path):
    """Hypothesis's own draws depend on the constants in the modules that it takes for local."""
    installed = tmp_path / "site-packages"
    shutil.copytree(Path(conformance.__file__).parent, installed / "conformance")
    shutil.copy(__file__, tmp_path / "drawing.py")
    (tmp_path / "constants.py").write_text(f"NUMBERS = {list(range(100, 900, 7))}")
    program = (
        "import constants, conformance, drawing\n"
        "assert 'site-packages' in conformance.__file__\n"
        "print(drawing.moves_for(5, 20))"
    )
    environment = {**os.environ, "PYTHONPATH": str(installed), "PYTHONHASHSEED": "7"}
    words = [sys.executable, "-c", program]
    theirs = subprocess.check_output(words, cwd=tmp_path, env=environment, text=True)
    assert theirs.strip() == str(moves_for(5, 20)) != str(moves_for(6, 20))


def test_requests_that_a_rule_added_are_aborted_and_finished_by_others():
    moves = moves_for(1, 60)
    added = {given[0].id for name, given in moves if name == "add"}
    aborted = {given[0] for name, given in moves if name == "abort"}
    assert len(added & aborted) > 3
