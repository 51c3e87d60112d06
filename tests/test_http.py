"""The http front: vLLM's own app, clients that wait and hang up, and who can cause a finding."""

import json
from dataclasses import replace
from math import inf
from random import Random

import pytest

from conformance.check.violations import Signature
from conformance.errors import BadInput, Unsupported
from conformance.observation.facts import CUMULATIVE, FINAL, Image, encoded
from conformance.run import in_engine_server, situations
from conformance.run.remote import RemoteRun
from conformance.run.replay import replay, start_for
from conformance.search import json_values, served
from conformance.search.engines import fronts_to_draw
from conformance.search.plan import Plan
from conformance.trace.fixtures import shipped_fixtures
from conformance.trace.model import Trace
from conformance.trace.ops import (
    Abort,
    Add,
    CallMethod,
    Finish,
    LoadAdapter,
    Pause,
    Read,
    Release,
    RemoveAdapter,
    ResetPrefixCache,
    Resume,
    ShutDown,
    Step,
)
from conformance.trace.read import read_op, read_trace
from conformance.trace.routes import CHAT, COMPLETIONS, REQUEST_ROUTES, ROUTES
from conformance.trace.surface import CALLS
from conformance.trace.write import dumps
from conformance.triage.evidence import Judge
from conformance.triage.impact import as_served, requests_showing
from tests.harness import NEWEST, Counted, known_on
from tests.measure.findings import OPEN

SIZES = {"block_size": 4, "max_model_len": 96, "max_num_seqs": 4, "num_gpu_blocks_override": 200}
SPEAKING = SIZES | {"tokenizer": "mixed", "tool_call_parser": "hermes", "enable_lora": True}
SPEAKING |= {"disable_log_stats": False, "enable_server_load_tracking": True}
TOOLS = encoded({"tools": [{"type": "function", "function": {"name": "f"}}]})
HANG_UP = Abort("a", hang_up=True)


def reached_by(engine_for, *ops, settings=SPEAKING, model="llama", front="http"):
    result = replay(engine_for(NEWEST, "sim"), Trace(ops, settings, model, front)).result
    assert [finding.violation.message for finding in result.findings] == []
    return result.reached


@pytest.mark.parametrize("pools", [False, True])
def test_every_route_for_requests_answers_both_ways(engine_for, pools):
    routes = {path: route for path, route in REQUEST_ROUTES.items() if route.pools == pools}
    ops = [
        Add(f"{kind}{at}", 5, 3, route=path, outputs=outputs, twice=True, more_prompts=more)
        for at, (path, route) in enumerate(routes.items())
        for kind, more in (("one", ()), ("whole", (2,) * route.takes_prompts))
        for outputs in [FINAL if kind == "whole" and not pools else CUMULATIVE]
    ]
    settings = SIZES | {"runner": "pooling"} if pools else SPEAKING
    reached = reached_by(engine_for, *ops, settings=settings)
    taken = {each for path, route in routes.items() for each in (path, *route.then)}
    assert {each for each in reached if each.startswith("/")} >= {f"{p}: 200" for p in taken}
    assert situations.BELOW_HTTP not in reached


def test_the_operator_s_operations_take_their_routes(engine_for):
    calls = [CallMethod(name) for name, call in CALLS.items() if call.route]
    ops = [LoadAdapter(2), Add("a", 5, 9, adapter=2), Step(), ResetPrefixCache(), Abort("a")]
    ops += [RemoveAdapter(2), Pause(generation=True), Step(3), *calls, Resume(), *calls]
    reached = reached_by(engine_for, *ops, Pause(sleep=True), Step(), Resume(), Resume())
    due = {*ROUTES.by_hand, *(call.path for call in CALLS.values() if call.route)}
    assert {each.partition(": ")[0] for each in reached if each.startswith("/")} >= due - {"/load"}


def test_every_route_of_the_app_is_driven_or_left_out(engine_for):
    routes = engine_for(NEWEST, "sim").surface().routes
    assert routes.unknown == ()
    assert {CHAT, "/v1/embeddings", "/sleep"} <= set(routes.driven)
    assert all(routes.left_out.values())


def test_fields_are_drawn_from_the_app_s_own_document(engine_for):
    document, random = engine_for(NEWEST, "sim").document(), Random(0)
    chat = served.fields_of(CHAT, document)

    def drawn(name):
        return [json_values.draw(random, chat[name], document.named) for _ in range(500)]

    assert (set(drawn("echo")), set(drawn("truncation_side"))) == ({True}, {"left", "right", None})
    assert {each.get("role") for messages in drawn("messages") for each in messages} > {
        "user",
        "tool",
    }
    assert "model" not in chat
    assert 'url"' not in json.dumps(list(map(drawn, chat)))


@pytest.mark.parametrize("in_worker", [True, False])
def test_documents_are_scored_against_each_token_of_a_query(engine_for, in_worker):
    settings = SIZES | {"runner": "pooling", "pooler_config": {"task": "token_embed"}}
    settings |= {"enable_flash_late_interaction": in_worker}
    ops = [Add(name, 5, 1, route="/v1/score", more_prompts=(2, 3)) for name in "ab"]
    assert reached_by(engine_for, *ops, HANG_UP, settings=settings)["/v1/score: 200"] == 1


def test_a_search_of_the_newest_release_draws_this_front_by_itself(engine_for):
    build = engine_for(NEWEST, "sim").build
    assert "http" in fronts_to_draw(build, build.fronts)
    assert "http" not in fronts_to_draw(build._replace(version="0.35.0"), build.fronts)


def test_the_model_says_what_it_is_told_and_a_parser_finds_the_call(engine_for):
    says = 'é<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    ops = [Add("a", 2, 30, route=CHAT, body=TOOLS, says=says, twice=True), Finish("a")]
    assert reached_by(engine_for, *ops)["response: a tool call"] == 1


def test_a_prompt_that_is_too_long_beside_one_that_fits_leaves_nothing(engine_for):
    reached = reached_by(engine_for, Add("a", 5, 3, outputs=FINAL, more_prompts=(200,)))
    assert reached[f"{COMPLETIONS}: 400"] == 1


def test_beams_a_slow_reader_and_a_shared_id(engine_for):
    beams = Add("a", 5, 3, n=2, outputs=FINAL, body=encoded({"use_beam_search": True}))
    shared = [Add(name, 4, 6, request_id="x", reads=name == "b") for name in "bc"]
    reached = reached_by(engine_for, beams, *shared, Step(4), Abort("b", hang_up=True), Read("c"))
    # One beam and then two twice, the slow reader, and the drain's request.
    assert (reached["ended: length"], reached[f"{COMPLETIONS}: hung up"]) == (7, 1)


@pytest.mark.parametrize("front", ["async", "http"])
def test_a_held_request_is_overtaken_and_then_goes_on_or_is_given_up(engine_for, front):
    picture = (Image(0, 1, 2),)
    held = [Add(name, 5, 2, images=picture, held_at="render") for name in "ab"]
    ops = [*held, Add("c", 5, 2), Finish("c"), HANG_UP, Release("b"), Finish("b")]
    ops += [Add("d", 5, 9, n=2, held_at="send", held_after=1), Step(2), Abort("d", hang_up=True)]
    settings = SIZES | {"mm_processor_cache_gb": 0}
    reached = reached_by(engine_for, *ops, settings=settings, model="qwen3.5", front=front)
    assert reached["hang-up: held at its render"] == reached["hang-up: held at its send"] == 1
    assert reached["ended: length"] == 3


@pytest.mark.parametrize("timeout", [0, 60])
def test_a_shutdown_ends_every_response(engine_for, timeout):
    ops = [Add("a", 5, 9), Add("b", 5, 9, outputs=FINAL), Step(2), ShutDown()]
    reached = reached_by(engine_for, *ops, settings=SIZES | {"shutdown_timeout": timeout})
    assert reached[f"{COMPLETIONS}: 200"] == 2


def test_what_no_route_carries_goes_to_async_llm_and_is_counted(engine_for):
    reached = reached_by(engine_for, Add("a", 5, 2, resumable=True), Finish("a"))
    assert reached[situations.BELOW_HTTP] == 1


def test_fields_for_http_are_refused_on_another_front(engine_for):
    with pytest.raises(Unsupported, match="only the http front"):
        reached_by(engine_for, Add("a", 5, 2, route=CHAT), settings=SIZES, front="async")


def test_a_request_s_own_text_survives_its_file(tmp_path):
    body = encoded(
        {"stop": " ", "user": "1", "echo": None, "a": [{"b": None}], "logit_bias": {"9": 5}}
    )
    add = Add("a", 3, 2, route=COMPLETIONS, body=body, says=' "a"\n', more_prompts=(1, 2))
    trace = Trace(
        (replace(add, held_at="render"), Release("a"), ShutDown()), SPEAKING, front="http"
    )
    (path := tmp_path / "a.toml").write_text(dumps(trace))
    assert read_trace(path) == trace


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"route": "/v1/chat"}, "unknown route"),
        ({"route": CHAT, "more_prompts": [2]}, "more prompts on this route"),
        ({"twice": True, "resumable": True}, "cannot have resumable"),
        ({"held_after": 1}, "takes held_at"),
    ],
)
def test_a_request_that_no_route_takes_is_refused_by_the_reader(fields, message):
    with pytest.raises(BadInput, match=message):
        read_op({"op": "add", "id": "a", "prompt": 1, "max_tokens": 1, **fields})


@pytest.mark.parametrize(
    ("name", "is_reachable"),
    [
        ("hang-up-lowers-load-twice", True),
        ("images-outgrow-processor-cache", True),
        ("aborted-beams-leave-a-choice-open", False),
        ("hang-up-cancels-its-own-abort", False),
    ],
)
def test_a_client_can_cause_only_what_shows_with_no_operator(engine_for, name, is_reachable):
    trace = shipped_fixtures()[name]
    signature = Signature(trace.expect.invariant, trace.expect.kind, trace.expect.cause)
    sent = requests_showing(engine_for(NEWEST, "sim"), as_served(trace), signature)
    assert bool(sent) == is_reachable


def test_a_search_finds_only_known_bugs_and_its_examples_replay_alike(engine_for):
    engine = engine_for(NEWEST, "sim")
    plan = Plan("llama", inf, 3, front="http", known=known_on(NEWEST), shrink_seconds=0)
    result = (search := Counted(engine, plan, examples=3)).run()
    assert [finding.signature for finding in result.findings if finding.is_new] == []
    assert result.reached["transitions on the http front"] == result.transitions
    setup, ops = max(search.operations, key=lambda each: sum(map(_is_for_http, each[1])))
    assert any(map(_is_for_http, ops))
    runs = []
    for _ in range(2):
        start_for(engine, Trace((), setup.settings, setup.model, setup.front))
        (run := RemoteRun(engine, go_on=True)).play(ops)
        runs.append((run.transitions, run.reached, run.call(in_engine_server.sent)))
    assert runs[0] == runs[1]


def _is_for_http(op):
    return isinstance(op, Add) and op.needs_http


def test_export_writes_a_script_for_a_stock_server(command_here, tmp_path):
    flags = f"--vllm={NEWEST}", "--backend=sim"
    done = command_here("export", "responses-stream-drops-its-error", *flags)
    assert "a response that was cut off in 10 of 10 tries" in done.stdout, done
    source = (tmp_path / "repro_responses_stream_drops_its_error.py").read_text()
    assert '"vllm", "serve"' in source
    assert "conformance." not in source


@pytest.mark.nightly
def test_a_stock_server_has_our_tokenizer_whatever_the_model(command_here):
    flags = f"--vllm={NEWEST}", "--backend=sim"
    done = command_here("export", "images-outgrow-processor-cache-http", *flags)
    assert "a client got status 500 in 10 of 10 tries" in done.stdout, done


@pytest.mark.nightly
@pytest.mark.parametrize("name", [name for name, trace in OPEN.items() if trace.front == "sync"])
def test_a_fixture_shows_over_http_what_it_shows_on_the_async_front(engine_for, name):
    if OPEN[name].expect.lack_on("sim") or "mm_processor_cache_gb" in OPEN[name].engine:
        pytest.skip("it takes a model that computes, or the server renders it otherwise")
    try:
        results = [
            replay(engine_for(NEWEST, "sim"), replace(OPEN[name], front=front)).result
            for front in ("async", "http")
        ]
    except Unsupported as lack:
        pytest.skip(str(lack))
    on_async, on_http = ({each.signature for each in result.findings} for result in results)
    assert on_http >= on_async


def test_a_request_s_logprobs_on_sim_do_not_depend_on_what_its_batch_asks_for(engine_for):
    few, many = (encoded({"logprobs": count, "temperature": 1, "seed": 1}) for count in (1, 5))
    # The wide request shares its steps with one of the twins, and not with the other.
    wide, twins = Add("w", 1, 8, body=many), Add("a", 5, 8, body=few, twice=True)
    settings = SIZES | {"max_num_seqs": 2}
    reached_by(engine_for, wide, twins, Finish("a"), settings=settings)


def test_a_hang_up_may_abort_one_call_and_let_another_begin(engine_for):
    unread = Add("a", 1, 1, reads=False, route="/v1/responses", twice=True)
    ops = [unread, Step(), replace(HANG_UP, mid_step=True)]
    reached = reached_by(engine_for, *ops, settings=SIZES | {"async_scheduling": True})
    assert reached["/v1/responses: hung up"] == 1


def test_a_known_bug_is_recognised_on_another_route_beside_one_with_the_same_fault(engine_for):
    engine, fixtures = engine_for(NEWEST, "sim"), shipped_fixtures()
    trace, other = (
        fixtures["stream-loses-space-after-reasoning"],
        fixtures["stream-keeps-end-of-text"],
    )
    own = replace(trace.ops[0], route="/invocations")
    trace = replace(trace, ops=(own, replace(other.ops[0], id="b"), Finish("a"), Finish("b")))
    cause = "/invocations, streamed: text not as in the whole answer"
    with engine.throwaway():
        ruling = Judge(engine, known_on(NEWEST)).rule(
            Signature("response-contract", "differs", cause), trace
        )
    assert ruling.known_as == "stream-loses-space-after-reasoning"


def test_a_table_with_an_entry_for_each_cached_block_is_no_leak(engine_for):
    settings = SIZES | {"enable_prefix_caching": True, "disable_log_stats": False}
    settings |= {"kv_cache_metrics": True, "kv_cache_metrics_sample": 1.0}
    reached_by(engine_for, Add("a", 9, 1), Finish("a"), settings=settings, front="sync")


def test_a_stream_with_a_choice_of_tool_and_no_tools_may_be_parsed(engine_for):
    body = encoded({"tool_choice": {"type": "shell"}})
    add = Add("a", 1, 1, route="/v1/responses", body=body, says="<tool_call>")
    assert reached_by(engine_for, add, Finish("a"))["/v1/responses: 200"] == 1
