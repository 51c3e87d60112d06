"""A draft of a bug report, in Markdown, for a person to read, finish and post."""

from conformance.export.render import title_of
from conformance.findings.results import Finding, Result
from conformance.report import text
from conformance.report.markdown import block, span

_STAND_INS = {
    "cpu": "with no GPU: vLLM's engine, scheduler and GPU model runner ran on stand-in kernels",
    "sim": "with no GPU: vLLM's engine and scheduler ran over a stand-in for the worker",
}


def draft(finding: Finding, result: Result, name: str, script: str, output: str) -> str:
    trace = finding.trace
    facts = [text.engine_line(result), *result.notes]
    if trace.expect and trace.expect.vllm:
        facts.append(f"Affected, according to the trace: {' or '.join(trace.expect.vllm)}")
    if trace.expect and trace.source:
        facts.append(f"Already reported: {trace.source}")
    where = "This was seen on an accelerator."
    if result.backend in _STAND_INS:
        where = f"This was seen {_STAND_INS[result.backend]}. It has not been run on a GPU."
    parts = [
        f"# [Bug]: {span(title_of(finding))}",
        "<!-- A draft. Before you post it, search for an earlier report, check it for private "
        "paths and IDs, and add the output of vLLM's collect_env.py. -->",
        "## Environment",
        block("\n".join(facts)),
        where,
        "## What goes wrong",
        block(text.describe_finding(finding, result, None)),
        "## To reproduce",
        "The script needs only vLLM. It exits with 1 where the bug shows, 0 where it does not, "
        "and 3 where it cannot tell. Its output ended with:",
        block("\n".join(output.strip().split("\n")[-20:])),
        f"<details><summary>{name}</summary>",
        block(script.rstrip()),
        "</details>",
    ]
    return "\n\n".join(parts) + "\n"
