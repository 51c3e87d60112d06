"""The pytest plugin, which adds the options of `conformance.suite`.

pytest loads it in every project that has us installed, so it does nothing else unless the suite
runs.
"""

from collections.abc import Generator
from typing import Any

import pytest

TESTED = "vllm-conformance tested"
# Each xdist worker holds a CUDA context, and a second vLLM on `sim`.
_WORKERS_ON_A_DEVICE = 4


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    cores = yield
    is_suite = any(argument.startswith("conformance.suite") for argument in config.args)
    is_on_device = is_suite and config.option.vllm_backend.strip().lower() == "gpu"
    return min(cores, _WORKERS_ON_A_DEVICE) if is_on_device else cores


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Read from the test reports, since xdist's controller does not load the suite."""
    reports = (report for group in terminalreporter.stats.values() for report in group)
    pairs = (pair for report in reports for pair in getattr(report, "user_properties", ()))
    for what in sorted({pair[1] for pair in pairs if pair[0] == TESTED}):
        terminalreporter.write_line(f"{TESTED} {what}. -rsx explains skips and expected failures.")


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vllm-conformance", "pytest --pyargs conformance.suite")
    for option, metavar, default, what in (
        ("model", "NAME", None, "a preset, a hub ID or a folder (default: jamba or nemotron-h)"),
        ("backend", "NAME", "gpu", "gpu, cpu or sim; there is no fallback (default: gpu)"),
        (
            "release",
            "VERSION|PATH",
            None,
            "test this release or source tree in a cached environment, not the installed vLLM",
        ),
        ("baseline", "VERSION|PATH", None, "fail only for what this release or tree lacks"),
        ("assume-version", "VERSION", None, "the release that a fork is based on, for known bugs"),
        ("time", "TIME", None, "search time for each shard (default: 15s)"),
        ("transitions", "N", None, "stop after about this many, over all shards"),
        ("shards", "N", "4", "how many searches, each with a seed of its own (default: 4)"),
        ("seed", "N", None, "the first shard's seed (default: a new one for each)"),
        ("known", "FILE", None, "your own known findings, each with a reason"),
        ("out", "DIR", "reports/latest", "where traces are saved (default: reports/latest)"),
    ):
        group.addoption(f"--vllm-{option}", metavar=metavar, default=default, help=what)
    group.addoption(
        "--vllm-engine",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="pin one of vLLM's EngineArgs in the searches; may be repeated",
    )
    group.addoption(
        "--vllm-plugin",
        action="append",
        default=[],
        metavar="FILE|MODULE",
        help="Python code that adds invariants, rules or a worker probe; may be repeated",
    )
    group.addoption(
        "--vllm-rename",
        action="append",
        default=[],
        metavar="FULL.NAME=NEW",
        help="a private name that a probe reads, and that this build has changed; may be repeated",
    )
    group.addoption(
        "--vllm-strict", action="store_true", help="warnings and an inconclusive search fail too"
    )
