"""`vllm-conformance export`: write a finding as a script or test, and a draft bug report."""

import re
from argparse import Namespace

from conformance.bugs.records import fixes
from conformance.cli.flags import EngineFlags
from conformance.cli.output import say, show
from conformance.drive.observable import refuse_unobservable
from conformance.errors import BadInput
from conformance.export import bug_report, drafts
from conformance.export.case import Case
from conformance.export.patch import patch_for
from conformance.export.trial import against_a_server, first_to_fail
from conformance.findings.results import Finding, Replay
from conformance.printable import printable
from conformance.releases import choice
from conformance.releases.catalog import VERSIONS
from conformance.report import text, traces, wording
from conformance.run.replay import replay
from conformance.trace.model import Expect
from conformance.triage.replays import judge
from conformance.versions import in_range


def run(options: Namespace) -> int:
    flags = EngineFlags(options)
    path, trace = flags.one_trace(options.trace)
    release = choice.choose_for_trace(flags.vllm, flags.model, trace)
    refuse_unobservable(trace.engine)
    traces.prepare_folder(options.out)
    # The prefix keeps the script from shadowing a module that it or vLLM imports.
    prefix = "test" if options.pytest else "repro"
    script = options.out / f"{prefix}_{re.sub(r'[^A-Za-z0-9]+', '_', path.stem)[:100]}.py"
    report = script.with_suffix(".md")
    for_server = script.with_name(script.name.replace(prefix, "serve", 1))
    protected = () if options.force else (script, report, for_server)
    for file in protected:
        drafts.refuse_if_edited(file)

    with flags.engine(release) as engine:
        done = replay(engine, trace, model=flags.model)
        finding = finding_meant(done)
        if not done.result.transitions:
            raise BadInput(
                "the engine fails before its first operation, so the model and the settings are "
                f"all that a report needs: {finding.violation.message}"
            )
        case = Case.of(finding, engine, done)
        judge(engine, done, flags.known(engine), done.result.findings)
        fix = fixes().get(finding.known_as or "")
        patch = patch_for(fix.edits, engine.build.root) if fix else None
        say("Running what is written, to see that it fails")
        # On another release a fix may apply, and not work.
        built = engine.build.version
        cure = fix.edits if fix and built in VERSIONS and in_range(built, fix.tested_on) else ()
        served = None if options.pytest else against_a_server(engine, case, for_server.name)
        if served and served.has_failed and finding.trace.front == "http":
            written, served = served, None
        else:
            written = first_to_fail(engine, case, script.name, options.pytest, cure)

    for file in protected:
        drafts.refuse_if_edited(file)
    drafts.write(script, written.source)
    if served:
        drafts.write(for_server, served.source)
    drafts.write(report, bug_report.draft(finding, done.result, script.name, patch))
    version, is_warning = release.as_flag if release else None, not finding.fails(strict=False)
    exec_flags = wording.replay_flags(version, done.result.backend, (), strict=is_warning)
    lines = [
        f"On {text.engine_line(done.result)}, it says:",
        f"  {written.says}",
        *wording.history(finding),
        f"{'Test' if options.pytest else 'Script'}: {script}",
        f"It {written.form}.",
        *([f"Against a stock `vllm serve`: {for_server}", f"  {served.says}"] if served else ()),
        f"Draft report, not posted: {report}",
        f"Run: {wording.replay_command(script, exec_flags, 'exec')}",
    ]
    show(printable("\n".join(lines)))
    return 0


def finding_meant(done: Replay) -> Finding:
    """The finding to export: one that `[expect]` matches, errors first, then root causes."""
    expect = done.trace.expect or Expect()
    matching = [finding for finding in done.result.findings if expect.matches(finding.signature)]
    if not matching:
        what = "the expected finding does not show" if expect.invariant else "nothing goes wrong"
        known = f" (the trace names {' or '.join(expect.vllm)})" if expect.vllm else ""
        backends = f", and --backend {' or '.join(expect.backends)}" if expect.backends else ""
        raise BadInput(
            f"{what} on {text.engine_line(done.result)}, so no script could be seen to fail. "
            f"Give --vllm with an affected release{known}{backends}"
        )
    first, *others = sorted(matching, key=lambda f: (not f.fails(strict=False), bool(f.follows)))
    for other in (finding for finding in others if not finding.follows):
        say(f"Left out, unless [expect] names it: {'; '.join(other.signature)}")
    return first
