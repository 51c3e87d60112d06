import codecs
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.errors import BadInput
from conformance.trace import document, values
from conformance.trace.fixtures import find_traces, shipped_fixtures
from conformance.trace.model import Expect, Trace
from conformance.trace.ops import Abort, Add, Prefix, ResetPrefixCache, Step, tokens_of
from conformance.trace.read import read_trace
from conformance.trace.settings import parse_assignments
from conformance.trace.write import dumps

CLEAN = """format = 1
model = "jamba"
ops = [
  { op = "add", id = "é", prompt = 5, max_tokens = 4 },
  { op = "step", times = 2 },
]
[engine]
max_num_seqs = 4
enable_chunked_prefill = true
"""
MEANT = Trace(
    (Add("é", 5, 4), Step(2)), {"max_num_seqs": 4, "enable_chunked_prefill": True}, "jamba"
)
TYPED = """
# A comment
Format = "1"
model = " Jamba "

[[ops]]
op = "ADD"   # another
id = " e\u0301"
prompt = "5"
max-tokens = 4.0

[[ops]]
op = " step "
times = " 2 "

[Engine]
max_num_seqs = "4"
enable-chunked-prefill = "True"
"""


def parse(tmp_path, content):
    path = tmp_path / "my trace.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        TYPED,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\xa0"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
    ],
)
def test_a_trace_as_people_save_it_means_the_same(tmp_path, content):
    assert parse(tmp_path, content) == MEANT


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model =", "modle =", "unknown key 'modle'; did you mean 'model'?"),
        ('"step"', '"stpe"', "operation 2: unknown operation 'stpe'; did you mean 'step'?"),
        ("max_tokens", "max_token", "operation 1: unknown key 'max_token'; did you mean 'max_tok"),
        ("max_num_seqs", "max_num_seq", "engine: unknown engine setting 'max_num_seq'; did you"),
        ('"jamba"', '"jambo"', "model: unknown model 'jambo'; did you mean 'jamba'?"),
        ('"jamba"', '"./no/such"', "the model folder './no/such' does not exist"),
        ("times = 2", "times = -2", "operation 2: times: must be at least 1, got -2"),
        ("prompt = 5", "prompt = true", "prompt: expected a whole number, got True"),
        ("prompt = 5", "prompt = 5.5", "prompt: expected a whole number, got 5.5"),
        ("prompt = 5,", "", "operation 1: the key 'prompt' is missing"),
        ("prompt = 5", "prompt = 5, prefix = { of = 'b', tokens = 6 }", "does not fit a prompt"),
        ("seqs = 4", "seqs = 0", "engine: max_num_seqs: must be at least 1"),
        ("format = 1", "format = 2\nnew_key = 1", "format: 2 is newer than this release reads"),
        ("format = 1", "", "the key 'format' is missing"),
        ("format = 1", "format = 1\nFORMAT = 1", "'format' is given twice"),
        ("times = 2 }", "times = 2", "not valid TOML"),
        ("[engine]", "[expect]\nvllm = '0.7.3'\n[engine]", "is not a version specifier"),
        ("times = 2", "times = 100_001", "past the limit of 100,000 operations"),
        ("prompt = 5", "prompt = 5, count = 1000, n = 1000", "past the limit of 100,000"),
        ("prompt = 5", "prompt = 999_999, count = 99", "past the limit of 20,000,000 prompt"),
        ("prompt = 5", "prompt = 0x" + "f" * 9000, "the number is too large"),
        ("times = 2", "times = " + "[" * 9000 + "]" * 9000, "nested more than 16"),
        ("times = 2", "times = " + "[" * 20 + "]" * 20, "nested more than 16"),
        ("max_num_seqs", "a" + ".a" * 100_000, "nested more than 16"),
        ("[engine]", "#" * document.MAX_BYTES, "larger than the limit of 512 KiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_trace_names_the_file_the_place_and_the_cause(tmp_path, old, new, message):
    with pytest.raises(BadInput) as error:
        parse(tmp_path, CLEAN.replace(old, new))
    assert str(error.value).startswith(f"{tmp_path / 'my trace.toml'}: ")
    assert message in str(error.value)


def test_an_unknown_encoding_is_not_guessed(tmp_path):
    with pytest.raises(BadInput, match="line 4: not valid UTF-8"):
        parse(tmp_path, CLEAN.encode("cp1252"))


def test_an_endless_file_is_refused():
    with pytest.raises(BadInput, match="larger than"):
        read_trace(Path("/dev/zero"))


@settings(database=None, deadline=None)
@given(st.text(min_size=1, max_size=20).filter(str.strip).map(values.request_id))
def test_any_id_survives_being_written(tmp_path_factory, name):
    trace = Trace(
        (Add(name, 9, 2, 3, 2, -1, 1, Prefix(name, 4)), Abort(name), ResetPrefixCache(True)),
        {"speculative_config": {"method": "ngram"}, "block_size": 4},
        "mamba",
        "async",
        title=name,
        expect=Expect("no-crash", "exception", name, (">=0.5.1",)),
    )
    assert parse(tmp_path_factory.mktemp("trace"), dumps(trace)) == trace


def test_the_tokens_of_an_id_never_change():
    assert tokens_of("a", 6) == (141, 208, 230, 144, 218, 144)
    assert tokens_of("a", 600)[:6] == tokens_of("a", 6)


def test_settings_on_the_command_line_are_typed():
    given = ["max-num-seqs=4", "dtype=half", "async_scheduling=False", 'hf_overrides={"a": 1}']
    assert parse_assignments(given) == {
        "max_num_seqs": 4,
        "dtype": "half",
        "async_scheduling": False,
        "hf_overrides": {"a": 1},
    }
    assert parse_assignments(["of_a_fork=0.5"], also={"of_a_fork"}) == {"of_a_fork": 0.5}


@pytest.mark.parametrize(
    ("spelled", "seconds"), [("90", 90), ("1.5m", 90), ("1h 30min", 5400), ("8H", 28800)]
)
def test_spans_of_time(spelled, seconds):
    assert values.seconds(spelled) == seconds


@pytest.mark.parametrize("spelled", ["", "0", "-5s", "5ms", "nan", "1e3", "ten"])
def test_bad_spans_of_time(spelled):
    with pytest.raises(BadInput):
        values.seconds(spelled)


def test_a_misspelt_fixture_gets_the_nearest_name():
    with pytest.raises(BadInput, match="did you mean 'free-called-twice'"):
        find_traces("free-caled-twice")


@pytest.mark.parametrize("name", shipped_fixtures())
def test_a_shipped_fixture_has_a_title_a_signature_and_a_range(name):
    trace = shipped_fixtures()[name]
    expect = trace.expect
    assert all([trace.title, trace.model, expect.invariant, expect.kind, expect.cause, expect.vllm])


@pytest.mark.parametrize(
    "ops",
    [
        'ops = [\n { op = "step",\n   times = 2, },\n]',
        f'ops = [{{ op = "step", times = 2 }}]\n# {".a" * 2000}',
        f'ops = [{{ op = "step", times = 2 }}]\ntitle = "{".a" * 2000}"',
    ],
)
def test_toml_1_1_and_dots_outside_keys_are_read(tmp_path, ops):
    (path := tmp_path / "typed.toml").write_text(f"format = 1\n{ops}")
    assert read_trace(path).ops == (Step(2),)
