"""Put each branch that a search missed down to the condition that kept it out."""

import ast
import re
from collections import Counter
from pathlib import Path


def branches(path, file):
    """Each that was missed, with its function, and its condition unless that was never called."""
    tests = {}
    for node in ast.walk(ast.parse(Path(path).read_text())):
        if isinstance(node, ast.If | ast.While | ast.For):
            tests[node.lineno] = ast.unparse(node.iter if isinstance(node, ast.For) else node.test)
    for function, region in file["functions"].items():
        ran = set(region["executed_lines"])
        gates = sorted(line for line, _ in region["missing_branches"] if line in ran)
        for branch in region["missing_branches"]:
            gate = max((gate for gate in gates if gate <= branch[0]), default=None)
            yield function, tests.get(gate, "") if ran else None, branch


def regions(path, file):
    """How many missed branches lie behind each function never called, or condition that ran."""
    return Counter((function, condition) for function, condition, _ in branches(path, file))


def reason(function, condition, patterns):
    """The first whose pattern matches `Class.function: condition`, or `Class.function` alone."""
    text = function if condition is None else f"{function}: {condition}"
    return next((why for why, pattern in patterns.items() if re.search(pattern, text, re.X)), None)
