"""The benchmark of vLLM's own fixes."""

import pytest

from tests.harness import engine_on
from tests.history import RELEASE, fixes, hunt


def test_there_are_fifty_fixes_and_each_is_named_after_its_test():
    assert len(fixes()) >= 50
    for name, fix in fixes().items():
        assert name.replace("-", "_") in fix.test.lower() if fix.test else fix.unconfirmed, name


@pytest.mark.nightly
@pytest.mark.vllm
def test_each_fix_can_be_undone_unless_it_says_what_is_lacking():
    with engine_on(RELEASE, "sim") as engine:
        undone = {name for batch in hunt.batches(engine, list(fixes())) for name in batch}
    assert [name for name in fixes().keys() - undone if not fixes()[name].lacking] == []
