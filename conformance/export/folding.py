"""Constant folding on source text: resolve each `if` on the given values, and keep the comments."""

import ast
from collections.abc import Iterator, Mapping
from itertools import accumulate
from textwrap import dedent, indent

_Change = tuple[int, int, str]  # start, end and replacement


def folded(source: str, given: Mapping[str, object]) -> str:
    """`source` must be ASCII, since `ast` counts columns in bytes."""
    while changes := sorted(_Folding(source, given).outermost(ast.parse(source)), reverse=True):
        for start, end, text in changes:
            source = source[:start] + text + source[end:]
    return source


class _Folding:
    def __init__(self, source: str, given: Mapping[str, object]) -> None:
        self._source, self._given = source, given
        self._lines = source.splitlines(keepends=True)
        self._starts = [0, *accumulate(map(len, self._lines))]

    def outermost(self, node: ast.AST) -> Iterator[_Change]:
        match node:
            case ast.If(test=test) if (holds := self._decided(test)) is not None:
                whole_lines = self._starts[node.lineno - 1], self._starts[node.end_lineno or 0]
                yield *whole_lines, self._branch(node, holds)
            case ast.IfExp(test, yes, no) if (holds := self._decided(test)) is not None:
                yield *self._span(node), self._text(yes if holds else no)
            case ast.If(test=ast.BoolOp(ast.And(), [first, second, *more]) as test) if (
                holds := self._decided(first)
            ) is not None:
                rest = self._text(test).partition(" and ")[2] if more else self._text(second)
                yield *self._span(test), rest if holds else "False"
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from self.outermost(child)

    def _decided(self, test: ast.expr) -> bool | None:
        if any(isinstance(n, ast.Name) and n.id not in self._given for n in ast.walk(test)):
            return None
        # The condition is our own source. Given values are only variables, never code.
        return bool(eval(compile(ast.Expression(test), "", "eval"), dict(self._given)))

    def _branch(self, node: ast.If, holds: bool) -> str:
        lines, margin, end_of_body = self._lines, " " * node.col_offset, node.body[-1].end_lineno
        body = "".join(lines[node.test.end_lineno : end_of_body])
        rest = "".join(lines[end_of_body : node.end_lineno]).lstrip("\n")
        if lines[node.lineno - 1].lstrip().startswith("elif"):
            return f"{margin}else:\n{body}" if holds else rest
        if not holds and rest.lstrip().startswith("elif"):
            return rest.replace("elif", "if", 1)
        return indent(dedent(body if holds else rest.partition("\n")[2]), margin)

    def _span(self, node: ast.expr) -> tuple[int, int]:
        assert node.end_lineno and node.end_col_offset
        start, end = self._starts[node.lineno - 1], self._starts[node.end_lineno - 1]
        return start + node.col_offset, end + node.end_col_offset

    def _text(self, node: ast.expr) -> str:
        return self._source[slice(*self._span(node))]
