"""A bug is its folder and its traces, and the reports are generated from those."""

import re
import shutil

import pytest

from conformance.bugs import records
from conformance.bugs.records import BadRecord, bugs, fixes, read_bugs
from conformance.patching.edits import Edit
from conformance.trace.fixtures import shipped_fixtures
from conformance.versions import in_range
from tests.harness import NEWEST
from tests.measure import findings, tables

RECORD = """suffers = "It stalls"
at_fault = "`schedule`"

[[fix]]
cures.a = ">=0.34.0"

[[fix.edit]]
function = "module:f"
old = "x"
new = "y"
"""


def _read(root, **texts):
    for name, text in texts.items():
        (root / name).mkdir(exist_ok=True)
        (root / name / records.RECORD).write_text(text)
    return read_bugs(root)


def test_each_fixture_is_in_the_folder_of_its_bug():
    """With no fix to try, it would be a new finding on the releases that have it."""
    folders = {name: bug.name for bug in bugs().values() for name in bug.fixes}
    assert folders == {n: t.expect.same_bug_as or n for n, t in shipped_fixtures().items()}


def test_a_fix_is_tested_on_the_newest_release_just_if_its_bug_is_open_there():
    tested = {name for name, fix in fixes().items() if in_range(NEWEST, fix.tested_on)}
    assert tested == set(findings.OPEN)


def test_an_included_fix_follows_a_fix_s_own_edits(tmp_path):
    including = RECORD.replace("\n\n[[fix.edit]]", '\nincludes = ["b"]\n[[fix.edit]]')
    included = RECORD.replace("cures.a", "cures.b").replace('"x"', '"z"')
    (fix,) = _read(tmp_path, a=including, b=included)["a"].fixes.values()
    assert fix == ((Edit("module:f", "x", "y"), Edit("module:f", "z", "y")), (">=0.34.0",))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("suffers", "sufers", "unknown key 'sufers'"),
        ('old = "x"', "", "the key 'old' is missing"),
        ('"y"', "1", "new must be text"),
        ('"y"', "y", "line 10"),
        ('">=0.34.0"', "0.34", "expected text"),
        ("cures.a", "cures.b", "no fix cures 'a'"),
        ("[[fix]]", '[[fix]]\nincludes = ["b"]', "'b' must be a fixture"),
        ("[[fix]]", '[[fix]]\nincludes = ["a"]', "whose fix includes no other"),
        ("[[fix]]", "[[fix]]\ncures.b = []\n[[fix]]", "a fix needs an edit"),
    ],
)
def test_a_wrong_record_is_refused_with_its_path(tmp_path, old, new, message):
    with pytest.raises(BadRecord, match=f"a/bug.toml: .*{message}"):
        _read(tmp_path, a=RECORD.replace(old, new))


def test_a_fixture_belongs_to_one_bug(tmp_path):
    with pytest.raises(BadRecord, match=r"b/bug\.toml: 'a' has a fix already"):
        _read(tmp_path, a=RECORD, b=RECORD)


def test_a_bug_that_has_not_been_measured_is_listed_as_such(tmp_path, monkeypatch):
    worst = findings.open_bugs()[0]
    shutil.copytree(records.FOLDER, tmp_path, dirs_exist_ok=True)
    (tmp_path / worst.bug.name / records.IMPACT).unlink()
    unmeasured = read_bugs(tmp_path)
    monkeypatch.setattr(findings, "bugs", lambda: unmeasured)
    assert f"/{worst.fixture}.toml) | not measured | not measured |" in findings.report()


def test_the_findings_and_the_readme_say_what_the_folders_do():
    """`python -m tests.measure.findings` rewrites both."""
    assert findings.REPORT.read_text() == findings.report()
    assert findings.README.read_text() == findings.readme()


def test_the_release_table_has_every_fixture_with_its_range():
    """`python -m tests.measure.releases` adds what is missing."""
    text = (tables.REPORTS / "releases.md").read_text()
    rows = re.findall(r"(?m)^\| \[(.+?)\].*\| (.+) \|$", text)
    stated = {name: tuple(re.findall("`(.+?)`", ranges)) for name, ranges in rows}
    assert stated == {name: trace.expect.vllm for name, trace in shipped_fixtures().items()}
