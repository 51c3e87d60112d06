"""Write into a planted fault's stored trace the signature that the fault gives on it.

python -m tests.faults.expect [--vllm VERSION] NAME...
"""

from argparse import ArgumentParser
from contextlib import ExitStack
from dataclasses import replace
from functools import cache

from conformance.run.replay import CANNOT_RUN, replay
from conformance.trace.model import Expect
from conformance.trace.read import read_trace
from conformance.trace.write import dumps
from tests.faults.catalog import patch_for
from tests.faults.stored import NAMES, backend_for, invariants_of, path_of
from tests.harness import NEWEST, engine_on


def write_signature(name, path, engine_for):
    """Or leave the file alone, and say what is wrong with the trace."""
    trace = read_trace(path)
    engine = engine_for(backend_for(name, trace))
    engine.patch(patch_for(name))
    shown = [finding.signature for finding in replay(engine, trace).result.findings]
    due = [each for each in shown if each.invariant in (invariants_of(name) or each[:1])]
    if not due:
        return f"with the fault it shows {shown or 'nothing'}"
    backends = trace.expect.backends if trace.expect else ()
    path.write_text(dumps(replace(trace, expect=Expect(*due[0], backends=backends))))
    print(f"{name}: {'; '.join(due[0])}")


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default=NEWEST)
    parser.add_argument("names", nargs="+", choices=NAMES, metavar="NAME")
    options = parser.parse_args()
    status = 0
    with ExitStack() as stack:
        engine_for = cache(lambda backend: stack.enter_context(engine_on(options.vllm, backend)))
        for name in options.names:
            path = path_of(name, options.vllm)
            try:
                problem = write_signature(name, path, engine_for)
            except CANNOT_RUN as error:
                problem = str(error)
            if problem:
                print(f"{path} is left as it was: {problem}")
                status = 1
    return status


if __name__ == "__main__":
    raise SystemExit(main())
