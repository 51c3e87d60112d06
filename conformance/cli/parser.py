"""The argument parser: every command and its flags."""

from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace, _SubParsersAction
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conformance.errors import unknown
from conformance.trace.model import PRESETS

_EXIT_CODES = (
    "exit codes: 0 nothing found (for fuzz, nothing new); 1 a violation; 2 bad input; "
    "3 the engine could not be started or observed, or the fault is ours"
)
_ONE_TRACE = "a file or a shipped fixture's name"


def parse(argv: Sequence[str] | None) -> Namespace:
    options, unparsed = build_parser().parse_known_args(argv)
    command: ArgumentParser = options.parser
    if flags := [word.partition("=")[0] for word in unparsed if word.startswith("--")]:
        command.error(unknown("flag", flags[0], command._option_string_actions))
    # Leftover words of an unquoted serve line may be API keys, so they are not echoed.
    if unparsed and getattr(options, "config", None):
        command.error(
            "there are words that it does not take; put the whole command after --config in quotes"
        )
    if unparsed:
        command.error(f"unrecognized arguments: {' '.join(unparsed)}")
    return options


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="vllm-conformance",
        description="Find leaked, lost and twice-freed request state in a real vLLM engine.",
        epilog=_EXIT_CODES,
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    fuzz = _command(commands, "fuzz", "search for violations, and shrink each to a short trace")
    folder = "the campaign's folder, for findings and reports; a later run carries on from it"
    _search_flags(fuzz, "reports/latest", folder)

    diff = _command(commands, "diff", "run the same traces on two builds, and show what differs")
    diff.epilog = "exit codes: 0 the two behaved alike; 1 they differed; 2 bad input; 3 no verdict"
    diff.add_argument(
        "traces",
        nargs="*",
        metavar="TRACE",
        help="compare these first; with no --time or --transitions, these alone",
    )
    _search_flags(diff, "reports/diff", "the folder for the trace of each difference")

    watch = _command(commands, "watch", "check every vLLM engine that a command runs")
    watch.epilog = (
        "exit codes: 0 nothing new; 1 a new finding; 2 bad input; "
        "3 it saw no engine, lost a probe, or COMMAND failed"
    )
    watch.add_argument(
        "words", nargs=REMAINDER, metavar="-- COMMAND", help="such as: -- vllm serve MODEL"
    )
    watch.add_argument(
        "--out",
        type=Path,
        default=Path("reports/watch"),
        metavar="DIR",
        help="the folder for findings and reports (default: %(default)s)",
    )
    watch.add_argument(
        "--backend",
        default="auto",
        metavar="sim|cpu",
        help="run COMMAND's engines with no GPU (default: as they are)",
    )
    watch.add_argument(
        "--checks",
        default="sampled",
        metavar="sampled|full",
        help="full checks all after every transition, whatever that costs (default: %(default)s)",
    )
    watch.add_argument(
        "--replay-later",
        action="store_true",
        help="replay findings only once COMMAND has ended; a replay loads a second vLLM",
    )
    watch.add_argument("--beside", nargs=2, help=SUPPRESS)
    _judging_flags(watch)
    _engine_flags(watch, "--vllm", "--rename", "--assume-version", "--strict", "--json")
    watch.set_defaults(backend="auto")

    affects = _command(commands, "affects", "list the open bugs that a deployment can meet")
    affects.epilog = "exit codes: 0 none was confirmed; 1 one was; 2 bad input; 3 no engine"
    _engine_flags(affects, "--vllm", "--assume-version", "--config", "--json")
    affects.set_defaults(backend="sim")

    replay = _command(commands, "replay", "run traces, and list every invariant that they violate")
    replay.add_argument(
        "traces",
        nargs="+",
        metavar="TRACE",
        help="a file, a folder, a shipped fixture's name, or a log of requests in JSON or CSV",
    )
    replay.add_argument(
        "--engine",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one of vLLM's EngineArgs, in place of the trace's; may be repeated",
    )
    for_logs = replay.add_argument_group("for a log of requests")
    for_logs.add_argument(
        "--aborts", metavar="SHARE", help="abort this share of them, such as 0.1 (default: 0)"
    )
    for_logs.add_argument("--seed", metavar="N", help="decides which, and when (default: 0)")
    for_logs.add_argument(
        "--pool",
        metavar="N",
        help="size the pool for this many requests of the model's length, from 1 (default: 8)",
    )
    for_logs.add_argument(
        "--hash-tokens",
        metavar="N",
        help="how many tokens each hash ID stands for (default: what the lengths show)",
    )
    for_logs.add_argument(
        "--time-unit",
        metavar="s|ms|us|ns",
        help="of the timestamps (default: what their form shows)",
    )
    for_logs.add_argument(
        "--out",
        type=Path,
        default=Path("reports/latest"),
        metavar="DIR",
        help="where a finding's shrunk trace is saved (default: %(default)s)",
    )
    replay.add_argument(
        "--front",
        metavar="sync|async|http|both",
        help="in place of the trace's; both is sync and async, which must then agree",
    )
    _engine_flags(replay)

    bisect = _command(commands, "bisect", "find the ranges of vLLM releases that a trace affects")
    bisect.epilog = "exit codes: 0 no release is affected; 1 one is; 2 bad input; 3 none ran"
    bisect.add_argument("trace", metavar="TRACE", help=_ONE_TRACE)
    bisect.add_argument(
        "--releases",
        metavar="WHICH",
        help="a list such as 0.5.2,0.5.3 or a range such as '>=0.6,<0.8' (default: all supported)",
    )
    bisect.add_argument(
        "--max-disk",
        metavar="SIZE",
        help="the most that all cached environments may take, such as 40GB; to stay under it, "
        "those that this bisect installed are removed again (default: no limit)",
    )
    _engine_flags(bisect, "--model", "--backend", "--plugin", "--json")

    export = _command(
        commands, "export", "write a script that needs only vLLM, and a draft bug report"
    )
    export.epilog = "exit codes: 0 written; 2 bad input, or no script shows it; 3 no engine"
    export.add_argument("trace", metavar="TRACE", help=_ONE_TRACE)
    export.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="default: the current folder"
    )
    export.add_argument(
        "--pytest", action="store_true", help="write a test for vLLM's suite, and not a script"
    )
    export.add_argument("--force", action="store_true", help="replace files that were edited")
    _engine_flags(export, "--vllm", "--model", "--backend", "--assume-version", "--rename")

    run = _command(commands, "exec", "run an exported script on a backend")
    run.epilog = "exit codes: 0 the bug did not show; 1 it did; 2 bad input; 3 it did not run"
    run.add_argument("script", type=Path, metavar="SCRIPT", help="as written by export")
    _engine_flags(run, "--vllm", "--model", "--backend", "--assume-version", "--strict", "--json")

    report = _command(commands, "report", "show a campaign's latest run, and rewrite its reports")
    report.add_argument("folder", type=Path, metavar="DIR", help="the --out of a fuzz")
    report.add_argument("--json", action="store_true", help="the result alone on standard output")

    for each in (fuzz, watch, report):
        each.add_argument("--verbose", action="store_true", help="every list and counter, in full")

    doctor = _command(commands, "doctor", "say whether this machine can run each backend")
    doctor.epilog = "exit codes: 0 some backend may run; 2 bad input; 3 none can"
    _engine_flags(doctor, "--vllm", "--assume-version", "--json")
    doctor.set_defaults(backend="auto")

    envs = _command(commands, "envs", "list or remove the cached environments of vLLM releases")
    envs.epilog = "exit codes: 0 done; 2 bad input"
    envs.add_argument("action", nargs="?", choices=("list", "prune"), default="list")
    envs.add_argument("versions", nargs="*", metavar="VERSION", help="to prune (default: all)")
    return parser


def _command(commands: "_SubParsersAction[ArgumentParser]", name: str, what: str) -> ArgumentParser:
    command = commands.add_parser(
        name, help=what, description=what, epilog=_EXIT_CODES, allow_abbrev=False
    )
    command.set_defaults(parser=command)
    return command


def _search_flags(command: ArgumentParser, out: str, what_is_out: str) -> None:
    command.add_argument(
        "--time",
        help="search time, such as 90s, 10m or 8h; start-up, triage and shrinking come on top "
        "(default: 60s, which in fuzz with --baseline ends at the first finding that fails)",
    )
    command.add_argument(
        "--transitions",
        metavar="N",
        help="stop after about this many, over all shards, however long that takes; "
        "with --time too, at whichever comes first",
    )
    command.add_argument(
        "--seed",
        metavar="N",
        help="gives the same operations, and with --transitions the same verdict "
        "(default: a new one)",
    )
    command.add_argument(
        "--out",
        type=Path,
        default=Path(out),
        metavar="DIR",
        help=f"{what_is_out} (default: %(default)s)",
    )
    command.add_argument(
        "--workers",
        metavar="N",
        help="shards on this machine, each a search with its own seed "
        "(default: one for each core, or for each GPU on gpu; "
        "with --tx, none)",
    )
    command.add_argument(
        "--tx",
        action="append",
        default=[],
        metavar="SPEC",
        help="one more shard, as pytest-xdist spells it, such as ssh=HOST; may be repeated",
    )
    command.add_argument(
        "--engine",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="pin one of vLLM's EngineArgs, which is otherwise drawn; may be repeated",
    )
    command.add_argument(
        "--front", metavar="sync|async|http", help="search one front (default: all)"
    )
    _judging_flags(command)
    _engine_flags(command)


def _judging_flags(command: ArgumentParser) -> None:
    command.add_argument(
        "--known", type=Path, metavar="FILE", help="your own known findings, each with a reason"
    )
    command.add_argument("--no-known", action="store_true", help="ignore the fixtures: all is new")
    command.add_argument(
        "--shrink-time",
        metavar="TIME",
        help="the most work on shrinking each new finding, as an idle core's time "
        "(default: 60s; with --baseline, 15s)",
    )


def _engine_flags(command: ArgumentParser, *only: str) -> None:
    """Add the shared flags, or only those named. The others are set to None."""

    def add(flag: str, **details: Any) -> None:
        if flag in only or not only:
            command.add_argument(flag, **details)
        else:
            command.set_defaults(**{flag[2:].replace("-", "_"): None})

    add(
        "--vllm",
        metavar="VERSION|PATH",
        help="a release, which runs in a cached environment, or a source tree, which runs over the "
        "nearest one (default: the installed vLLM; with none, the newest release that fits)",
    )
    add(
        "--baseline",
        metavar="VERSION|PATH",
        required=command.prog.endswith("diff"),
        help="the build that a change started from; fuzz and replay fail only for what it lacks",
    )
    add(
        "--rename",
        action="append",
        default=[],
        metavar="FULL.NAME=NEW",
        help="a private name of vLLM's that a probe reads, and that this build has changed; "
        "may be repeated",
    )
    add(
        "--config",
        metavar="FILE",
        required=command.prog.endswith("affects"),
        help='a `vllm serve` YAML file, or the command itself, as "vllm serve MODEL --flags"',
    )
    add("--git-bisect", action="store_true", help="exit with 125 in place of 2 or 3")
    add(
        "--model",
        metavar="NAME",
        help=f"{', '.join(PRESETS)}, a hub ID or a folder "
        "(default: the trace's; else jamba, or nemotron-h where the release has no Jamba); fuzz "
        "and diff take several, with commas, or all for every preset that the release has",
    )
    add(
        "--backend",
        default="auto",
        metavar="auto|gpu|cpu|sim",
        help="auto is gpu where there is an accelerator, else cpu (default: %(default)s)",
    )
    add(
        "--assume-version",
        metavar="VERSION",
        help="the release that a fork or source build is based on, for matching known bugs",
    )
    add(
        "--hang-time",
        metavar="TIME",
        help="how long one operation may take (default: 300s on gpu, 30s on cpu, 10s on sim)",
    )
    add(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE|MODULE",
        help="Python code that adds invariants, rules or a worker probe; may be repeated",
    )
    add("--strict", action="store_true", help="warnings and an inconclusive search fail too")
    add("--json", action="store_true", help="the result alone on standard output")
