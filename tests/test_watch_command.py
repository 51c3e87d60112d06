"""`watch` as operators run it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from conformance import watch
from conformance.observation.facts import Image
from conformance.trace.ops import Abort, Add, Finish, Prefix, ResetPrefixCache, Step
from conformance.trace.read import read_trace
from conformance.watch import spool
from conformance.watching.recorded import History
from tests.faults.catalog import patch_for
from tests.harness import COMMAND, NEWEST, command, command_json
from tests.watched import servers

_TIGHT = f"{servers.SMALL} --enable-prefix-caching --num-gpu-blocks-override=300"
# A process that reports as a watched one does, with no vLLM.
_REPORTS = """
import os, sys
from conformance.check.violations import Signature, Violation
from conformance.watch import spool
leak = Violation(Signature("slot-count", "leaked", "somewhere"), "<b>a</b> leaks", ("a",))
stem = spool.find_or_create() / "1"
for entry in [
    {"what": "engine", "model": "llama", "settings": {"scheduling_policy": "fcfs"}},
    {"what": "add", "id": "a", "prompt": 5, "max_tokens": 9},
    {"what": "abort", "id": "a", "step": 2},
] * ("recorded" in sys.argv):
    spool.Journal(stem).append({"engine": 1, "step": 0, "time": 0} | entry)
spool.write_status(stem, {
    "pid": os.getpid(), "python": sys.executable, "vllm": "0.36.0", "models": ["m"],
    "device": "cuda", "engines": 1, "transitions": 5, "reached": {}, "skipped": {}, "notes": [],
    "lost": {"a probe": "why"} if "lost" in sys.argv else {},
    "sightings": [spool.sighting_of(leak, "a worker")] if "leak" in sys.argv else [],
})
if "segfault" in sys.argv:
    import faulthandler
    faulthandler.enable(stem.with_suffix(spool.STACK).open("w"))
    faulthandler._sigsegv()
if "stay" in sys.argv:
    sys.stdin.read()
sys.exit(7 * ("fail" in sys.argv))
"""
_PROGRAM = [sys.executable, "-c", _REPORTS]


def _once(holds):
    deadline = time.monotonic() + 120
    while not (answer := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return answer


def _result_in(folder, holds):
    def read():
        try:
            result = json.loads((folder / "result.json").read_text())
        except FileNotFoundError:
            return None
        return holds(result) and result

    return _once(read)


@pytest.mark.parametrize(
    ("words", "status", "verdict", "command_exit"),
    [
        (_PROGRAM, 0, "passed", 0),
        ([*_PROGRAM, "leak"], 1, "failed", 0),
        ([*_PROGRAM, "leak", "fail"], 1, "incomplete", 7),
        ([*_PROGRAM, "segfault"], 1, "incomplete", 128 + signal.SIGSEGV),
        ([*_PROGRAM, "fail"], 3, "incomplete", 7),
        ([*_PROGRAM, "lost"], 3, "incomplete", 0),
        (["echo", "--vllm", "no engine"], 3, "incomplete", 0),
    ],
)
def test_the_exit_code(tmp_path, words, status, verdict, command_exit):
    done = command("watch", "--json", f"--out={tmp_path}", "--", *words, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"]) == (status, verdict), done.stderr
    assert result["command_exit"] == command_exit
    assert command_json("report", tmp_path) == (status, result)
    assert "<b>a</b>" not in (tmp_path / "report.html").read_text()
    assert not list(tmp_path.glob(".watch-*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give the command to watch after --"),
        (("--", "no-such-program"), "is no command that can be run"),
        (("--checks=most", "--", "true"), "--checks"),
        (("--chekcs=full", "--", "true"), "--checks"),
    ],
)
def test_bad_input_leaves_the_last_report(tmp_path, arguments, message):
    (tmp_path / "result.json").write_text("earlier")
    done = command("watch", f"--out={tmp_path}", *arguments)
    assert (done.returncode, (tmp_path / "result.json").read_text()) == (2, "earlier")
    assert message in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_goes_to_the_command_and_a_kill_leaves_the_report(tmp_path, number):
    words = [*COMMAND, "watch", f"--out={tmp_path}", "--", *_PROGRAM, "stay"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        _result_in(tmp_path, lambda result: result["engines"])
        process.send_signal(number)
        status = process.wait(60)
    _, result = command_json("report", tmp_path)
    expected = (0, "passed", 143) if number == signal.SIGTERM else (-9, "incomplete", None)
    assert (status, result["verdict"], result["command_exit"]) == expected
    assert result["transitions"] == 5
    command("watch", f"--out={tmp_path}", "--", "true")
    assert not list(tmp_path.glob(".watch-*"))


def test_a_second_watch_leaves_the_files_of_one_that_runs(tmp_path):
    words = [*COMMAND, "watch", f"--out={tmp_path}", "--", *_PROGRAM, "stay"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL):
        _result_in(tmp_path, lambda result: result["engines"])
        command("watch", f"--out={tmp_path}", "--", "true")
        assert len(list(tmp_path.glob(f".watch-*/*{spool.STATUS}"))) == 1


def test_the_variable_alone_does_the_same(tmp_path):
    variables = os.environ | {watch.FOLDER_VARIABLE: str(tmp_path)}
    subprocess.run([*_PROGRAM, "leak"], env=variables, check=True, capture_output=True, timeout=60)
    result = _result_in(tmp_path, lambda result: result["verdict"] == "failed")
    assert [each["cause"] for each in result["findings"]] == ["somewhere"]


def test_unasked_the_plugin_imports_nothing():
    program = """
import sys
from importlib.metadata import entry_points
(plugin,) = entry_points(group="vllm.general_plugins")
before = set(sys.modules)
plugin.load()()
print(*sorted(set(sys.modules) - before))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["conformance", "conformance.watch", "conformance.watch.plugin"]


def test_a_plugin_that_cannot_load_lets_the_program_go_on(tmp_path):
    program = "import sys; from conformance.watch import plugin; sys.modules['tomllib'] = None"
    words = sys.executable, "-c", f"{program}; plugin.register()"
    done = command("watch", "--json", f"--out={tmp_path}", "--", *words)
    assert (done.returncode, json.loads(done.stdout)["command_exit"]) == (3, 0)
    assert "cannot watch this process" in done.stderr


def test_a_journal_keeps_its_latest_lines_in_order(tmp_path):
    journal = spool.Journal(stem := tmp_path / "1")
    for number in range(30_000):
        journal.append({"number": number, "padding": "x" * 40})
    numbers = [each["number"] for each in spool.read_journal(stem)]
    assert numbers == list(range(numbers[0], 30_000)) and 7_000 < len(numbers) < 16_000


def test_a_history_becomes_a_trace_that_reaches_no_other_machine():
    settings = {"scheduling_policy": "fcfs", "max_num_seqs": 4, "gpu_memory_utilization": 0.9}
    settings["kv_transfer_config"] = {"kv_connector": "MooncakeConnector"}
    entries = [
        {"what": "engine", "step": 0, "model": "org/model", "settings": settings},
        {"what": "add", "step": 7, "id": "x", "prompt": 40, "max_tokens": 9000, "salt": 12345},
        {"what": "end", "step": 9, "id": "x", "reason": "stop", "tokens": 2},
        {"what": "add", "step": 10, "id": "y", "prompt": 50, "max_tokens": 3, "prefix": ["x", 32]},
        {"what": "abort", "step": 10, "id": "y"},
    ]
    entries[3]["images"] = [[777, 33, 4]]
    *_, trace = History(entries, ["y"], as_sent=False).traces(last_step=12)
    assert trace.ops == (
        Add("b", 40, 18, stop_after=2, salt=1),
        Step(3),
        Add("a", 50, 3, prefix=Prefix("b", 32), images=(Image(1, 33, 4),)),
        Abort("a"),
        Step(2),
    )
    assert trace.engine == {"scheduling_policy": "fcfs", "max_num_seqs": 4}


def test_a_load_is_staged_for_the_abort_that_met_it():
    entries = [
        {"what": "engine", "step": 0, "model": "llama", "settings": {"scheduling_policy": "fcfs"}},
        {"what": "add", "step": 70, "id": "x", "prompt": 40, "max_tokens": 3},
        {"what": "load", "step": 75, "id": "x"},
        {"what": "abort", "step": 76, "id": "x"},
    ]
    staged, *_ = History(entries, ["x"], as_sent=False).traces(last_step=77)
    stored = Add("b", 40, 1), Finish("b"), Step(8), ResetPrefixCache()
    loaded = Add("a", 40, 3, prefix=Prefix("b", 40)), Step(), Abort("a"), Step(8)
    assert staged.ops == stored + loaded


@pytest.mark.vllm
def test_a_leak_on_a_real_server_is_logged_counted_and_shrunk(tmp_path):
    options = {"patch": patch_for("abort-keeps-blocks")}
    with servers.serving(
        tmp_path / "out", "llama", _TIGHT, "--shrink-time=2s", **options
    ) as server:
        outcomes = server.send(60)
        counter = 'vllm_conformance_violations_total{invariant="slot-count"} '
        assert float(server.get("/metrics").partition(counter)[2].split()[0]) > 0
        server.wait_until(lambda: server.result["unjudged"] or server.result["findings"])
        assert not servers.has_marker(server)
        status, result = server.stop()
    (finding,) = result["findings"]
    assert (status, result["command_exit"], outcomes.get("failed")) == (1, 0, None)
    assert server.log.count("vllm-conformance: slot-count: leaked") == 1
    assert len(read_trace(Path(finding["trace"])).ops) <= 4 and not finding["confirmation"]
    assert not servers.has_marker(server)


@pytest.mark.vllm
def test_what_does_not_replay_has_its_timeline_and_what_shows_instead_is_reported(tmp_path):
    flags = f"--vllm={NEWEST}", "--shrink-time=1s", f"--out={tmp_path}", "--json"
    words = *_PROGRAM, "leak", "recorded"
    done = command("watch", *flags, "--", *words, patch=patch_for("abort-keeps-blocks"))
    seen, shown = sorted(json.loads(done.stdout)["findings"], key=lambda each: each["seen"])
    assert "did not show" in seen["confirmation"] and "step 2: abort a" in seen["detail"]
    assert shown["cause"] == "cache blocks, abort: kept in req_to_blocks"
    assert (shown["ops"], shown["confirmation"]) == (3, None)


@pytest.mark.vllm
def test_a_server_outlives_a_fault_in_our_probe(tmp_path):
    (patch := tmp_path / "patch.py").write_text(
        "from conformance.probes.v1 import blocks\n"
        "def raising(self, request, *rest):\n"
        f"    raise KeyError('{servers.MARKER}')\n"
        "blocks.BlockProbe._published = raising\n"
    )
    with servers.serving(tmp_path / "out", "llama", _TIGHT, patch=str(patch)) as server:
        outcomes = server.send(60)
        status, result = server.stop()
    assert outcomes["answered"] + outcomes["hung up"] == 60
    assert (status, list(result["unproven"])) == (3, ["the scheduler's probe"])
    assert server.log.count("vllm-conformance has lost") == 1
    assert not servers.has_marker(server)


@pytest.mark.vllm
def test_under_pytest_a_finding_names_its_test_and_a_test_may_break_the_rules(tmp_path):
    (tmp_path / "test_it.py").write_text((servers.PROGRAMS / "scheduler_tests.py").read_text())
    flags = f"--vllm={NEWEST}", "--backend=sim", "--shrink-time=1s", "--json"
    options = {"patch": patch_for("abort-keeps-blocks"), "cwd": tmp_path}
    options["env"] = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    done = command("watch", *flags, "--", "pytest", "test_it.py", **options)
    result = json.loads(done.stdout)
    assert (done.returncode, result["command_exit"]) == (1, 0), done.stderr
    assert [each["test"] for each in result["findings"]] == ["test_it.py::test_that_aborts"]
    assert result["reached"]["schedulers set aside, as a test changed their state directly"] == 1
