"""The planted faults' stored traces, and the releases on which each is replayed.

A fault's trace is `tests/stored/faults/NAME.toml`, with hyphens for spaces. A release on which that
does not show the same signature has its own, `VERSION/NAME.toml`.
"""

from pathlib import Path

from tests.faults.catalog import NAMED_FAULTS, OTHER_EDITS
from tests.faults.reported import REPORTED

FOLDER = Path(__file__).parents[1] / "stored/faults"

# A plain replay cannot show these. The tests of what they take plant them.
WITH_NO_TRACE = (
    "cached-prefix-does-not-go-first",  # it breaks no invariant, and takes `diff`
    "crash-once",  # no replay shows it, by design
    "endless-loop",  # these two take a watchdog with short limits
    "memory-hog",
    "moved-internals",  # these three stop the engine's start
    "typo-in-a-worker",
    "typo-with-speculation",
)
_REPORTS = {f"report {number}": bug for number, bug in REPORTED.items()}
NAMES = [name for name in (*NAMED_FAULTS, *OTHER_EDITS, *_REPORTS) if name not in WITH_NO_TRACE]

# Releases that lack the feature in which the fault is.
ABSENT = {
    # A Mamba state is kept at every block or at none, with no interval between.
    "state-is-kept-too-seldom": ("0.36.0",),
    # The scheduler orders no checkpoint inside a chunk.
    "checkpoint-is-ordered-a-token-early": ("0.35.0", "0.34.0"),
    # The host waits for the stores, and the model need not.
    "model-does-not-wait-for-stores": ("0.35.0", "0.34.0"),
    # No state is kept for an answer's end.
    "answer-is-not-kept": ("0.34.0",),
    # The decode engine does not look at a lease before it reads.
    "blocks-are-read-past-their-lease": ("0.34.0",),
    # There is no such limit.
    "max_async_kv_loads_per_step": ("0.34.0",),
}
# Releases in which the fault can be planted, but no trace is known to show it.
UNREACHED = {
    # The encoder's cache is no larger than its budget, and so keeps to that too.
    "encoder-budget-ignored": ("0.34.0",),
    # It takes a stop after the first position, which cannot be forced there under speculation.
    "tokens-past-a-stop-string": ("0.34.0",),
}


def faults_of(version):
    return [name for name in NAMES if version not in (ABSENT | UNREACHED).get(name, ())]


def path_of(name, version):
    file = f"{name.replace(' ', '-')}.toml"
    return own if (own := FOLDER / version / file).exists() else FOLDER / file


def invariants_of(name):
    """Those that may name it. For a few faults, only the trace says which does."""
    if name in _REPORTS:
        return _REPORTS[name].invariants
    return (NAMED_FAULTS[name].invariant,) if name in NAMED_FAULTS else None


def backend_for(name, trace):
    needs_runner = name in NAMED_FAULTS and NAMED_FAULTS[name].needs_runner
    return "cpu" if needs_runner or (trace.expect and "cpu" in trace.expect.backends) else "sim"
