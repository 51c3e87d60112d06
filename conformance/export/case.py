"""The finding to export, its engine, and the values of `parts.given` that follow from them."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from conformance.check.transfers.base import Transfers
from conformance.drive.setup import Build
from conformance.drive.topology import is_paired
from conformance.export import scenario
from conformance.export.assemble import Piece, names_in, part
from conformance.export.checks import Check
from conformance.export.header import Header
from conformance.findings.results import Finding, Replay
from conformance.observation.profile import SCRIPTED_CONNECTOR, Feature, Profile
from conformance.observation.tokens import STOP_TOKEN
from conformance.process.supervisor.environment import FORCED
from conformance.process.supervisor.supervised import SupervisedEngine
from conformance.trace.model import (
    PRESETS,
    PRESETS_WITH_IMAGES,
    Settings,
    connector_in,
    takes_eagle_head,
)
from conformance.trace.ops import Add, Append, Finish, Pause

BACKENDS_FOLDER = Path(__file__).parents[1] / "backends"
_NOT_FOR_A_CLIENT = ("PYTHONHASHSEED", "HOST_IP")
_OF_OUTPUTS = ("on_output", "on_any_output", "on_stall", "after_abort", "history")


def title_of(finding: Finding) -> str:
    """A trace's title describes the finding that it expects, so it is used only with `[expect]`."""
    trace = finding.trace
    return (trace.expect and trace.title) or finding.violation.message.partition("\n")[0]


class Case(NamedTuple):
    finding: Finding
    build: Build
    profile: Profile
    reaches_end: bool  # no crash or stall came after it

    @classmethod
    def of(cls, finding: Finding, engine: SupervisedEngine, done: Replay) -> "Case":
        invariants = {each.signature.invariant for each in done.result.findings}
        reaches_end = invariants.isdisjoint(("no-crash", "progress"))
        return cls(finding, engine.build, engine.profile, reaches_end)

    @property
    def is_v0(self) -> bool:
        return not self.build.has_core_process

    @property
    def header(self) -> dict[str, str]:
        finding, model = self.finding, self.finding.trace.model
        assert model
        about = title_of(finding), *finding.signature, finding.violation.severity
        return dict(zip(Header._fields, (*about, self.build.version, model), strict=False))

    @property
    def fits_a_client(self) -> bool:
        """Whether a plain vLLM engine in the script's process can run the trace, without us."""
        trace = self.finding.trace
        settings = trace.engine
        return all(map(scenario.has_call, trace.ops)) and not (
            any(name.endswith("parallel_size") and settings[name] != 1 for name in settings)
            or (trace.front != "sync" and not self.is_v0)
            or trace.model in PRESETS_WITH_IMAGES
            or connector_in(settings) == SCRIPTED_CONNECTOR
            or is_paired(settings)
            or self.profile.pools
            or takes_eagle_head(trace.model, settings.get("speculative_config"))
        )

    def checked_by(self, check: Check) -> tuple[Piece, dict[str, object]]:
        """The check's code, and the values of `parts.given` for the check and its driver."""
        trace, profile, (_, kind, cause) = self.finding.trace, self.profile, self.finding.signature
        adds = [op for op in trace.ops if isinstance(op, Add)]
        options = [scenario.options_of(add) for add in adds]
        compares, settings = check.part.endswith("logprobs"), self._settings()
        is_preset, altered = trace.model in PRESETS, dict(profile.altered)
        config = BACKENDS_FOLDER / "presets" / str(trace.model) / "config.json"
        environment = {name: FORCED[name] for name in FORCED if name not in _NOT_FOR_A_CLIENT}
        given = {
            "SETTINGS": settings,
            "MODEL_CONFIG": json.loads(config.read_text()) if is_preset else None,
            "ENVIRONMENT": FORCED | {"VLLM_USE_V1": "0"} if self.is_v0 else environment,
            "KIND": kind,
            "CAUSE": cause,
            "V0": self.is_v0,
            "IS_ASYNC": trace.front == "async",
            "OFFLOADS": profile.offloads,
            "REDRAWS_WEIGHTS": is_preset and (compares or "speculative_config" in settings),
            "SIZES": [
                name
                for name, value in trace.engine.items()
                if type(value) is int and name in settings and name not in altered
            ],
            "PENDING_TABLE": profile.pending_table,
            "ASKED": set().union(*options),
            "PAUSES": Pause() in trace.ops,
            "LOGPROBS": compares or (self.is_v0 and check.part == "exception"),
            # Some V0 releases take no logits processor, and a stop on the first token needs none.
            "STOPS_LATE": Feature.LATE_STOP in profile.features
            and not (self.is_v0 and all(each.get("stop_after", 1) == 1 for each in options)),
            "STOP_TOKEN": STOP_TOKEN,
            "LAST_ID": _unused_id({single.id for add in adds for single in add.singles()}),
            "PATIENCE": self._patience(),
            "REACHES_END": self.reaches_end,
            **check.given,
        }
        code = part(f"checks/{check.part}", given)
        uses = names_in(code.code)
        waits = any(isinstance(op, Finish) for op in trace.ops)
        waits |= any(add.prefix or add.resumable for add in adds)
        follows = waits or trace.front == "async" or not uses.isdisjoint(_OF_OUTPUTS)
        return code, given | {"CHECK_USES": uses, "FOLLOWS_OUTPUTS": follows}

    def _settings(self) -> Settings:
        trace = self.finding.trace
        base: Settings = {"skip_tokenizer_init": True, "disable_log_stats": True}
        if trace.model not in PRESETS:
            base["model"] = trace.model
        else:
            base |= {"load_format": "dummy", "max_model_len": self.profile.max_model_len}
            # Sized by GPU memory, so small a model would get millions of blocks.
            if self.profile.blocks:
                base["num_gpu_blocks_override"] = self.profile.blocks
            if self.is_v0:
                base["swap_space"] = 1 / 128
        settings = base | {k: v for k, v in trace.engine.items() if k in self.build.settings}
        # The presets' tokenizer is not in the script, and none of its requests needs one.
        return settings | {"skip_tokenizer_init": True} if trace.model in PRESETS else settings

    def _patience(self) -> int:
        """Enough steps to compute every token twice, one at a time."""
        ops, profile = self.finding.trace.ops, self.profile
        tokens = sum(op.prompt + (op.max_tokens or 0) for op in ops if isinstance(op, Append))
        for op in ops:
            if isinstance(op, Add):
                length = min(op.prompt + op.max_tokens, profile.max_model_len)
                tokens += length * op.n * (op.count or 1)
        for_transfers = Transfers.patience if profile.offloads else 0
        return 2 * (tokens + profile.lookahead + profile.in_flight) + 8 + for_transfers


def _unused_id(taken: Collection[str]) -> str:
    name = "last"
    while any(other.startswith(name) for other in taken):
        name += "_"
    return name
