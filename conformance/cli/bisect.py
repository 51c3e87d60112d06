"""`vllm-conformance bisect`: find the releases on which a trace shows its finding."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from conformance.cli import FOUND
from conformance.cli.flags import EngineFlags, parsed
from conformance.cli.output import say, show
from conformance.drive.observable import refuse_unobservable
from conformance.errors import BadInput, EngineError
from conformance.printable import printable
from conformance.releases import bisect_ranges, bisect_report, catalog, choice, disk_limit
from conformance.releases.bisect_replay import Trial, replay_on
from conformance.releases.catalog import Release
from conformance.report import json_result


def run(options: Namespace) -> int:
    flags = EngineFlags(options)
    named = parsed("--releases", options.releases, bisect_ranges.releases_named)
    releases = named or catalog.SUPPORTED
    limit_gb = parsed("--max-disk", options.max_disk, disk_limit.gigabytes)
    path, trace = flags.one_trace(options.trace)
    refuse_unobservable(trace.engine)

    trials: list[Trial] = []
    try:
        with disk_limit.installer(limit_gb, say) as install:
            for number, release in enumerate(releases, 1):
                say(f"Trying vLLM {release.version} ({number} of {len(releases)})")
                trials.append(_trial(release, path, flags, install))
    finally:
        extents = bisect_ranges.extents(trials, trace.expect)
        if trials and options.json:
            show(bisect_report.as_json(extents, trials, json_result.FORMAT))
        elif trials:
            show(printable(bisect_report.as_text(extents, trials)))
    verdicts = {each.verdict for extent in extents for each in extent.verdicts}
    if verdicts == {"unknown"}:
        raise EngineError("none of these releases could run the trace as it stands")
    return FOUND if "affected" in verdicts else 0


def _trial(
    release: Release, path: Path, flags: EngineFlags, install: Callable[[Release], object]
) -> Trial:
    try:
        # Refuse before the download if the catalog says that this release cannot run it.
        flags.refuse_unfit(choice.choose_release(release, flags.model))
        install(release)
    except (BadInput, EngineError) as error:
        return Trial(release.version, str(error))
    model = [f"--model={flags.model}"] if flags.model else []
    plugins = [f"--plugin={plugin}" for plugin in flags.plugins]
    return replay_on(release.version, path, ["--backend", flags.backend, *model, *plugins])
