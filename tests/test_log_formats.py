"""Each format of a log gives the same requests, and another file is told what we take."""

import gzip
import json
from datetime import datetime, timedelta

import pytest

from conformance.errors import BadInput
from conformance.trace import workload
from conformance.trace.log_files import is_log
from conformance.trace.ops import Add, Step

SECRET = "hunter2"
REQUESTS = [(3 * i, 1 + i * 37 % 200, 1 + i * 11 % 50) for i in range(100)]


def lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


def text(tokens, letter="a"):
    return letter * 4 * tokens


def turns(*texts):
    return {"conversations": [{"from": "human", "value": each} for each in texts]}


def batched(url="/v1/chat/completions", **body):
    return {"custom_id": "a", "method": "POST", "url": url, "body": body}


def chat(prompt, answer):
    parts = [{"type": "text", "text": text(prompt - 1)}]
    messages = [{"role": "system", "content": text(1)}, {"role": "user", "content": parts}]
    return batched(messages=messages, max_tokens=answer)


def date(seconds):
    return f"{datetime(2023, 11, 16, 23, 59) + timedelta(seconds=seconds)}.6805900"


LOGS = {
    "timed.jsonl": lines(
        {"timestamp": 1000 * t, "input_length": p, "output_length": a} for t, p, a in REQUESTS
    ),
    "burst.csv": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    + "".join(f"{t},GPT-4,{p},{a},{p + a},API log\n" for t, p, a in REQUESTS),
    "azure.csv": "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    + "".join(f"{date(t)},{p},{a}\n" for t, p, a in REQUESTS),
    "share.json": json.dumps([turns(text(p), text(a), "more") for _, p, a in REQUESTS], indent=1),
    "batch.jsonl": lines(chat(p, a) for _, p, a in REQUESTS),
    "prompts.jsonl": lines({"prompt": text(p), "output_tokens": a} for _, p, a in REQUESTS),
}


def read(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert is_log(path)
    return list(workload.operations(workload.survey(path), 0, 0))


def lengths(ops):
    return [(op.prompt, op.max_tokens) for op in ops if isinstance(op, Add)]


@pytest.mark.parametrize("name", LOGS)
def test_every_format_gives_the_same_lengths_in_the_same_order(tmp_path, name):
    ops = read(tmp_path, name, LOGS[name])
    assert lengths(ops) == [each[1:] for each in REQUESTS]
    assert set(ops[1::2]) == {Step(100 if name[:5] in ("timed", "burst", "azure") else 1)}
    assert read(tmp_path, f"{name}.gz", gzip.compress(LOGS[name].encode("utf-16"))) == ops


@pytest.mark.parametrize("delimiter", ";\t")
def test_a_table_as_a_spreadsheet_saves_it(tmp_path, delimiter):
    table = LOGS["burst.csv"].replace(",", delimiter).replace("\n", "\r\n")
    saved = f"\ufeffOur traffic\r\n\r\n{table}{delimiter * 5}\r\n"
    assert read(tmp_path, "a.csv", saved) == read(tmp_path, "b.csv", LOGS["burst.csv"])


def test_text_keeps_its_shared_prefixes(tmp_path):
    prompts = [text(32) + text(16, letter) for letter in "bc"] + [text(48, "d")]
    ops = read(tmp_path, "a.jsonl", lines({"prompt": each} for each in prompts))
    first, second, third = (add.own_tokens() for add in ops[::2])
    assert first[:32] == second[:32] != third[:32] and first[32:] != second[32:]


def test_accents_count_the_same_however_they_were_saved(tmp_path):
    ops = read(tmp_path, "a.jsonl", lines({"prompt": 4 * each} for each in ("\xe9", "e\u0301")))
    assert lengths(ops) == [(2, 256)] * 2


def test_a_batch_may_have_several_prompts_token_ids_and_embeddings(tmp_path):
    records = [
        batched("/v1/completions", prompt=[text(2), text(3)], max_tokens=5),
        batched("/v1/completions", prompt=[7, 8, 9, 10]),
        batched("/v1/embeddings", input=[[1], [2, 3]]),
        batched("/v1/responses", instructions=text(2), input=text(4), max_output_tokens=9),
    ]
    expected = [(2, 5), (3, 5), (4, 256), (1, 1), (2, 1), (6, 9)]
    assert lengths(read(tmp_path, "a.jsonl", lines(records))) == expected


@pytest.mark.parametrize(
    ("name", "more"), [("burst.csv", "999,GPT-4,0,0,0,API log\n"), ("a.jsonl", lines([turns("a")]))]
)
def test_requests_with_no_prompt_or_no_turn_are_counted(tmp_path, name, more):
    (path := tmp_path / name).write_text(LOGS.get(name, lines([turns("a", "b")] * 100)) + more)
    assert ((log := workload.survey(path)).requests, log.left_out) == (100, 1)


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.parquet", "PAR1", "looks like a Parquet file.*BurstGPT"),
        ("a.json", '{\n"request_throughput": 1}', "looks like the results of `vllm bench serve`"),
        ("a.jsonl", lines([{SECRET: 1}]), "looks like JSON with other keys"),
        ("a.csv", f"{SECRET},1\n2,3\n", "looks like text with no header"),
        ("a.csv", "", "no request"),
        ("a.csv", "Timestamp,Request tokens\n1,2\n", "line 2: the key 'response_tokens'"),
        ("a.csv", LOGS["azure.csv"] + f"{SECRET},1,1\n", "line 102: timestamp: expected a date"),
        ("a.csv", LOGS["azure.csv"] + f"{date(0)},1,200,5\n", "line 102: it has more cells"),
        ("a.json", json.dumps([turns("a", "b"), {"conversations": SECRET}]), "entry 2: conv"),
        ("a.jsonl", lines([batched(prompt="a", max_tokens=SECRET)]), "line 1: max_tokens"),
        ("a.jsonl.gz", SECRET, "not a whole gzip file"),
        ("a.csv.gz", gzip.compress(LOGS["burst.csv"].encode())[:-20], "not a whole gzip file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_another_file_is_refused_by_its_cause_and_with_none_of_its_text(
    tmp_path, name, content, says
):
    with pytest.raises(BadInput, match=says) as error:
        read(tmp_path, name, content)
    assert SECRET not in str(error.value)
