"""`vllm-conformance watch`: check every vLLM engine that a command runs."""

import os
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from conformance import watch
from conformance.campaign.folder import Folder
from conformance.cli.flags import EngineFlags, parsed
from conformance.cli.output import say
from conformance.cli.report import exit_status, show_outcome
from conformance.errors import BadInput, EngineError
from conformance.findings.results import Outcome, Result, Watched, now
from conformance.process.supervisor.supervised import Target, patch_from_environment
from conformance.releases import choice, environments, installed
from conformance.report import wording
from conformance.trace import values
from conformance.triage.known import read_known
from conformance.watch import spool
from conformance.watching.command import Beside, Command, environment_for
from conformance.watching.judging import Judge
from conformance.watching.reports import Reports, owning
from conformance.watching.session import STILL_RUNNING, Session

_SHRINK_SECONDS = 60.0
_NICENESS = 19


def run(options: Namespace) -> int:
    words = options.words[options.words[:1] == ["--"] :]
    if not (words or options.beside):
        raise BadInput("give the command to watch after --, as in: watch -- vllm serve MODEL")
    flags = EngineFlags(options)
    with values.at("--checks"):
        checks = values.choice(options.checks, "value", watch.CHECKS)
    seconds = parsed("--shrink-time", options.shrink_time, values.seconds) or _SHRINK_SECONDS
    entries = read_known(options.known) if options.known else ()
    backend = "" if flags.backend == "auto" else flags.backend
    release = flags.vllm
    if backend in ("sim", "cpu") and not (release or installed.installed_folder()):
        release = choice.choose_release(None, "llama")
    if release and release.has_v0:
        raise EngineError(f"watch needs the V1 engine, not {release}")
    like = Target(
        backend, None, flags.hang_seconds, patch_from_environment(), renames=flags.renames
    )
    (folder := Folder(options.out)).open()
    target = choice.target_for(release, like, say)
    if release and "pytest" in " ".join(words):
        environments.add_pytest(release, say)
    judge = Judge(target, entries, not options.no_known, flags.assumed, seconds)

    replay_flags = wording.replay_flags(
        options.vllm, "sim", (), options.strict, flags.hang_seconds, flags.assumed, flags.renames
    )
    blank = Outcome(Result("unknown", backend, "unknown"), 0, now(), replay_flags, options.strict)
    blank.problem, blank.watched = STILL_RUNNING, Watched(0, None)
    with ExitStack() as stack:
        own = Path(options.beside[1]) if options.beside else spool.create_in(options.out)
        stack.enter_context(owning(own))
        reports = Reports(own)
        command: Command | Beside
        if options.beside:
            command = Beside(int(options.beside[0]))
        else:
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="vllm-conformance-")))
            variables = environment_for(target, scratch) | {
                watch.FOLDER_VARIABLE: str(own.parent),
                watch.SPOOL_VARIABLE: str(own),
                watch.CHECKS_VARIABLE: checks,
            }
            command = Command(words, variables, options.json)
        folder.begin(blank)
        # Replays get only the time that the server leaves.
        os.nice(_NICENESS)
        outcome = Session(command, reports, folder, blank, say).run(judge, options.replay_later)
    show_outcome(outcome, options)
    return exit_status(outcome)
