"""Logs of requests: how they are read, in which units, and their replay."""

import json

import pytest

from conformance.cli.parser import parse
from conformance.cli.workloads import Workloads
from conformance.errors import BadInput
from conformance.trace import workload
from conformance.trace.model import Trace
from conformance.trace.ops import Abort, Add, Step
from conformance.trace.read import read_trace
from conformance.trace.write import dumps
from tests.faults.catalog import patch_for
from tests.harness import BEFORE_NEWEST, NEWEST, command, command_json, nightly

SECRET = "hunter2"
NOW = 1_760_000_000  # a date, in seconds


def line(timestamp, prompt, answer, *ids):
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    return json.dumps(dict(zip(keys, (timestamp, prompt, answer, ids), strict=True)))


LINES = line(0, 600, 4, 0, 1), line(90, 1100, 0, 0, 2, 3), line(95.5, 10, 9, 4)


def saved(tmp_path, lines, encoding="utf-8", end="\n"):
    (path := tmp_path / "log.jsonl").write_text(end.join(lines) + end, encoding)
    return path


def read(path, *units):
    return list(workload.operations(workload.survey(path, *units), 0, 0))


def traffic(size, gap, first=0, blocks=3, has_ends=True):
    """Six requests that share all but their last whole block, and half a block after that."""
    return [
        line(first + gap * i, blocks * size + size // 2, 2, *range(blocks - 1), *own)
        for i in range(6)
        for own in [(100 + i, 200 + i)[: 1 + has_ends]]
    ]


def assert_is_traffic(ops, size, steps):
    assert ops[1::2] == [Step(steps)] * 5
    prompts = [add.own_tokens() for add in ops[::2]]
    assert {len(prompt) for prompt in prompts} == {3 * size + size // 2}
    assert len({prompt[: 2 * size] for prompt in prompts}) == 1
    assert len({prompt[2 * size : 2 * size + 8] for prompt in prompts}) == 6


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")]
)
def test_a_log_becomes_operations_however_it_was_saved(tmp_path, encoding, end):
    log = workload.survey(saved(tmp_path, LINES, encoding, end))
    first, step, second, third = workload.operations(log, 0, 0)
    assert (step, second) == (Step(3), Add("r2_", 1100, 1, hash_ids=(0, 2, 3)))
    assert first.own_tokens()[:512] == second.own_tokens()[:512] != third.own_tokens()
    assert first.own_tokens()[512:] != second.own_tokens()[512:600]
    assert log.longest == 1101
    assert sum(isinstance(op, Abort) for op in workload.operations(log, 1, 5)) == 3


@pytest.mark.parametrize("has_ends", [True, False])
@pytest.mark.parametrize(
    ("size", "gap", "first"),
    [
        (512, 1500, 0),
        (16, 1.5, 0),
        (64, 1500, 0),
        (1024, 1500, 0),
        (512, 1.5, NOW),
        (16, 1500, NOW * 10**3),
        (256, 1500 * 10**3, NOW * 10**6),
        (512, 1500 * 10**6, NOW * 10**9),
    ],
)
def test_units_that_a_log_shows_are_followed(tmp_path, size, gap, first, has_ends):
    ops = read(saved(tmp_path, traffic(size, gap, first, has_ends=has_ends)))
    assert_is_traffic(ops, size, 50)


@pytest.mark.parametrize(
    ("size", "gap", "unit"),
    [(512, 1.5, "s"), (64, 1.5, "s"), (16, 1500, "ms"), (512, 1_500_000, "us"), (16, 1.5e9, "ns")],
)
def test_a_doubtful_unit_of_time_is_asked_for(tmp_path, size, gap, unit):
    path = saved(tmp_path, traffic(size, gap))
    with pytest.raises(BadInput, match="--time-unit"):
        read(path)
    assert_is_traffic(read(path, None, unit), size, 50)


def test_whole_seconds_are_told_by_a_pace_that_no_server_has(tmp_path):
    with pytest.raises(BadInput, match="--time-unit"):
        read(saved(tmp_path, traffic(512, 1, blocks=30)))
    assert workload.survey(saved(tmp_path, traffic(512, 10))).time_unit == "ms"


def test_an_unusual_block_size_is_asked_for(tmp_path):
    path = saved(tmp_path, traffic(48, 1500))
    with pytest.raises(BadInput, match=r"line 1: it has 4 hash_ids for 168 tokens.*--hash-tokens"):
        read(path)
    assert_is_traffic(read(path, 48), 48, 50)
    with pytest.raises(BadInput, match="4 hash_ids cannot stand for 512 tokens each"):
        read(path, 512)


@pytest.mark.parametrize("size", [16, 512])
def test_a_line_that_does_not_fit_the_others_is_named(tmp_path, size):
    with pytest.raises(BadInput, match="line 7: "):
        read(saved(tmp_path, [*traffic(size, 0), line(0, size, 1, 0, 1, 2)]))


def test_a_trace_keeps_the_size_of_its_hashed_blocks(tmp_path):
    ops = tuple(read(saved(tmp_path, traffic(16, 1.5))))
    (path := tmp_path / "trace.toml").write_text(dumps(Trace(ops)))
    assert_is_traffic(list(read_trace(path).ops), 16, 50)


def test_hashes_of_64_bits_keep_their_prefixes_apart(tmp_path):
    lines = [line(0, 16, 1, each) for each in (2**64 - 1, 2**64 - 2, 2**64 - 1)]
    first, second, third = (add.own_tokens() for add in read(saved(tmp_path, lines)))
    assert first == third != second


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        (f"{{{SECRET}", "not valid JSON"),
        (f'["{SECRET}"]', "a table"),
        (line(1, 0, 1), "input_length"),
        (line(SECRET, 1, 1), "timestamp"),
        (line(float("nan"), 1, 1), "timestamp"),
        (line(1, 1, [SECRET]), "output_length"),
        (line(1, 1, 1, SECRET), "hash_ids"),
        (f'{{"prompt": "{SECRET}"}}', "missing"),
    ],
)
def test_a_bad_line_is_refused_with_its_number_and_none_of_its_text(tmp_path, bad, says):
    with pytest.raises(BadInput, match=f"line 3: .*{says}") as error:
        read(saved(tmp_path, [LINES[0], "", bad]))
    assert SECRET not in str(error.value)


def test_a_doubtful_log_gets_exit_2_before_any_engine(tmp_path):
    done = command("replay", saved(tmp_path, traffic(512, 1.5)), "--vllm", NEWEST)
    assert (done.returncode, "--time-unit" in done.stderr) == (2, True)


def replayed(engine, path, *flags):
    logs = Workloads(parse(["replay", str(path), *map(str, flags)]), [path])
    done = logs.replay(engine, path, Trace((), model="llama"), "sync")
    logs.save(done)
    return done.result


@pytest.mark.parametrize("version", [NEWEST, *map(nightly, BEFORE_NEWEST)])
def test_small_blocks_get_their_hits_and_a_note_says_how_they_were_read(
    engine_for, tmp_path, version
):
    result = replayed(engine_for(version, "sim"), saved(tmp_path, traffic(16, 1.5)))
    assert (result.findings, result.reached["prefix cache hit"]) == ([], 5)
    assert "6 requests in 7.5 s, with --time-unit s and --hash-tokens 16" in result.notes[-1]


def test_a_fault_in_small_blocks_shrinks_to_a_trace(engine_for, tmp_path):
    engine = engine_for(NEWEST, "sim", "hit-takes-no-reference")
    replayed(engine, saved(tmp_path, traffic(16, 0)), "--out", tmp_path / "out")
    trace = read_trace(next((tmp_path / "out").glob("*.toml")))
    assert len(trace.ops) <= 4 and trace.engine["block_size"] == 16


@pytest.mark.nightly
@pytest.mark.vllm
@pytest.mark.parametrize("change", ["", "hit-takes-no-reference"])
def test_a_fault_in_real_traffic_shrinks_to_a_trace(tmp_path, change):
    lines = [line(40 * i, 1050 + 15 * i, 20, 0, 1 + i % 3, 9 + i) for i in range(30)]
    flags = "--vllm", NEWEST, "--backend", "sim", "--model", "llama", "--out", tmp_path / "out"
    flags += "--aborts", 0.2, "--pool", 2
    status, result = command_json("replay", saved(tmp_path, lines), *flags, patch=patch_for(change))
    assert status == bool(change)
    if change:
        trace = read_trace(next((tmp_path / "out").glob("*.toml")))
        assert len(trace.ops) <= 10 and trace.engine["max_model_len"] <= 1024
    else:
        assert result["reached"]["prefix cache hit"] and result["reached"]["abort: decoding"]
