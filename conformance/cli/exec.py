"""`vllm-conformance exec`: run an exported script or test on a backend."""

import ast
import json
from argparse import Namespace
from pathlib import Path

from conformance.cli import FOUND, NO_ENGINE
from conformance.cli.flags import EngineFlags
from conformance.cli.output import say, show
from conformance.errors import BadInput
from conformance.export.header import read_header
from conformance.printable import printable
from conformance.process.supervisor.script import run_script
from conformance.releases import choice, installed
from conformance.report import json_result
from conformance.run.model_choice import choose_model
from conformance.versions import releases_near


def run(options: Namespace) -> int:
    flags = EngineFlags(options)
    header = read_header(_parsed(options.script))
    asked = flags.vllm
    if header and not (asked or installed.installed_folder()):
        asked = choice.named(releases_near(choice.assumed_version(header.vllm))[0])
    release = choice.choose_release(asked, flags.model)
    with flags.engine(
        release, header.backend if header and flags.backend == "auto" else ""
    ) as engine:
        model = choose_model(engine.build, flags.model)[0] if flags.model else None
        done = run_script(engine, options.script, model)

    build, failed = engine.build, done.status == FOUND
    severity = header.severity if header else "error"
    # A script has no trace to replay with a fix, so known bugs are matched by signature alone.
    alike = flags.known(engine).candidates.get(header.signature, ()) if header and failed else ()
    known_as = next(iter(alike), None)
    if options.json:
        finding = {
            **(header.signature._asdict() if header else {}),
            "severity": severity,
            "known": known_as is not None,
            "known_as": known_as,
            "message": done.last_line,
        }
        result = {
            "format": json_result.FORMAT,
            "vllm": build.version,
            "backend": build.backend,
            "model": model or (header and header.model),
            "findings": [finding] if failed else [],
            "notes": engine.notes,
            **done._asdict(),
        }
        show(json.dumps(result, indent=1))
    else:
        lines = [done.output.rstrip(), *(f"Note: {note}" for note in engine.notes)]
        lines += [f"Known: {known_as}"] if known_as else []
        lines.append(f"vLLM {build.version}, {build.backend} backend: exit status {done.status}")
        show(printable("\n".join(lines)))
    if failed and severity == "warning" and not options.strict:
        say("This finding is a warning, which fails only with --strict")
        return 0
    return done.status if done.status in (0, FOUND) else NO_ENGINE


def _parsed(script: Path) -> ast.Module:
    if script.suffix.lower() == ".toml":
        raise BadInput(f"{script} is a trace. Replay it, or export it to get a script")
    try:
        tree = ast.parse(script.read_bytes(), str(script))
    except OSError as error:
        raise BadInput(f"{script}: cannot be read: {error.strerror}") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadInput(f"{script}: not a Python script: {error}") from None
    if not tree.body:
        raise BadInput(f"{script}: the script is empty")
    return tree
