"""Make a trace of what the flight recorder has written."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import conformance
from conformance.drive.served import CONNECTOR, FEATURES, SPECULATION
from conformance.observation.facts import Image
from conformance.trace.model import OFFLOADER, SIMPLE_OFFLOADER, Settings, Trace
from conformance.trace.ops import Abort, Add, Finish, Op, Prefix, ResetPrefixCache, Step, fresh_ids

Entry = dict[str, Any]
_SIZES = {
    *("block_size", "encoder_cache_size", "max_model_len", "max_num_batched_tokens"),
    *("max_num_seqs", "num_gpu_blocks_override", "tensor_parallel_size"),
}
_PRESETS = Path(conformance.__file__).with_name("backends") / "presets"
# A request that was cut short is given this many tokens more than it came to.
_SPARE_TOKENS = 16
# About how long a load takes, and more than any transfer does in a replay.
_STEPS_OF_A_LOAD, _STEPS_OF_A_TRANSFER = 3, 8
_CHILD = re.compile(r"(\d+)_(.+)", re.DOTALL)  # as vLLM names those of a request with n above 1


def model_name(given: str) -> str:
    path = Path(given)
    return path.name if path.parent.resolve() == _PRESETS.resolve() else given


def time_of(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3] + " UTC"


def _settings(recorded: Settings) -> Settings:
    """A connector that may reach another machine is left out, and a drafter's model is."""
    settings = {name: value for name, value in recorded.items() if name in FEATURES | _SIZES}
    transfer: Any = settings.pop(CONNECTOR, None)
    if transfer and transfer["kv_connector"] in (OFFLOADER, SIMPLE_OFFLOADER):
        settings[CONNECTOR] = transfer | {"kv_role": "kv_both"}
    speculation: Any = settings.get(SPECULATION)
    if speculation and speculation["method"] != "mtp":
        settings[SPECULATION] = speculation | {"method": "ngram", "prompt_lookup_max": 2}
    return settings


class History:
    def __init__(self, entries: list[Entry], requests: Collection[str], as_sent: bool) -> None:
        """`requests` are those of a finding. With `as_sent`, children are joined into one add."""
        opening = next(each for each in entries if each["what"] == "engine")
        self._model, self._settings = model_name(opening["model"]), _settings(opening["settings"])
        self._entries = [each for each in entries if each["what"] != "engine"]
        self._requests, self._as_sent = tuple(requests), as_sent
        self._ends = {each["id"]: each for each in entries if each["what"] == "end"}
        self._labels: dict[str, str] = defaultdict(fresh_ids().__next__)
        self._numbers: dict[str, dict[int, int]] = defaultdict(
            lambda: defaultdict(count(1).__next__)
        )

    def is_about_them(self, entry: Entry) -> bool:
        """The engine's ID for a request has the client's in it."""
        return any(name in entry.get("id", "") for name in self._requests)

    def timeline(self) -> str:
        def line(entry: Entry) -> str:
            sizes = ("prompt", "max_tokens", "reason", "tokens")
            rest = ", ".join(f"{key} {entry[key]}" for key in sizes if key in entry)
            what = f"{entry['what']} {entry.get('id', '')} {rest}".strip()
            return f"{time_of(entry['time'])}  step {entry['step']}: {what}"

        theirs = [each for each in self._entries if self.is_about_them(each)]
        return "\n".join(map(line, theirs or self._entries[-12:]))

    def traces(self, last_step: int) -> Iterator[Trace]:
        """Ever more of the history. The last has all."""
        parts = [list(filter(self.is_about_them, self._entries))]
        parts += [self._entries[-size:] for size in (24, 240) if size < len(self._entries)]
        parts = [*filter(None, parts), self._entries]
        for ops in (*self._around_a_load(), *(self._ops(part, last_step) for part in parts)):
            yield Trace(tuple(ops), self._settings, self._model)

    def _around_a_load(self) -> Iterator[list[Op]]:
        """A replay's loads come at other times, so the last that an operation met is staged."""
        adds = {each["id"]: each for each in self._entries if each["what"] == "add"}
        loads, met = dict[str, Entry](), []
        for entry in self._entries:
            if entry["what"] == "load" and entry["id"] in adds:
                loads[entry["id"]] = entry
            elif entry["what"] in ("abort", "reset"):
                met += [
                    (load, entry)
                    for name, load in loads.items()
                    if entry.get("id", name) == name
                    if entry["step"] - load["step"] <= _STEPS_OF_A_LOAD
                    if self.is_about_them(load) or not self._requests
                ]
        for load, entry in met[-1:]:
            add, first = self._add(adds[load["id"]], load["step"]), self._labels[""]
            yield [
                replace(add, id=first, max_tokens=1, stop_after=None, prefix=None),
                Finish(first),
                Step(_STEPS_OF_A_TRANSFER),
                ResetPrefixCache(),
                replace(add, prefix=Prefix(first, add.prompt)),
                Step(),
                *filter(None, [self._op(entry, load["step"])]),
                Step(_STEPS_OF_A_TRANSFER),
            ]

    def _ops(self, entries: list[Entry], last_step: int) -> list[Op]:
        ops: list[Op] = []
        step = entries[0]["step"] if entries else last_step
        for entry in entries:
            if (op := self._op(entry, last_step)) is None:
                continue
            if entry["step"] > step:
                ops.append(Step(entry["step"] - step))
                step = entry["step"]
            before = ops[-1] if ops else None
            if isinstance(before, Add) and isinstance(op, Add) and before.id == op.id:
                ops[-1] = replace(before, n=before.n + 1)
            elif op != before:
                ops.append(op)
        return [*ops, Step(max(1, last_step - step))]

    def _label(self, name: str) -> str:
        child = self._as_sent and _CHILD.fullmatch(name)
        return self._labels[child[2] if child else name]

    def _op(self, entry: Entry, last_step: int) -> Op | None:
        if entry["what"] == "add":
            return self._add(entry, last_step)
        if entry["what"] == "abort":
            return Abort(self._label(entry["id"]))
        if entry["what"] == "reset":
            return ResetPrefixCache(entry["force"], entry["offloaded"])
        return None

    def _add(self, entry: Entry, last_step: int) -> Add:
        def number(kind: str, given: int) -> int:
            return given and self._numbers[kind][given]

        end = self._ends.get(entry["id"], {"reason": "", "tokens": last_step - entry["step"]})
        most, stop_after = min(entry["max_tokens"], end["tokens"] + _SPARE_TOKENS), None
        if end["reason"] == "stop" and end["tokens"] and "runner" not in self._settings:
            # Not every release can force a stop token under speculation.
            is_forced = SPECULATION not in self._settings
            most, stop_after = (most, end["tokens"]) if is_forced else (end["tokens"], None)
        of, shared = entry.get("prefix", ("", 0))
        return Add(
            self._label(entry["id"]),
            entry["prompt"],
            max(1, most),
            stop_after=stop_after,
            priority=entry.get("priority", 0) * (self._settings["scheduling_policy"] != "fcfs"),
            prefix=Prefix(self._label(of), shared) if shared else None,
            salt=number("salt", entry.get("salt", 0)),
            adapter=number("adapter", entry.get("adapter", 0)),
            images=tuple(Image(number("image", n), *rest) for n, *rest in entry.get("images", ())),
            skips_cache=entry.get("skips_cache", False),
        )
