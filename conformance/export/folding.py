"""Decide, in a part's text, each condition that rests on given values alone. Comments stay."""

import ast
from collections.abc import Mapping
from itertools import accumulate
from textwrap import dedent, indent


def folded(source: str, given: Mapping[str, object]) -> str:
    """`source` is ASCII, so that a column is a character."""
    while True:
        folder = _Folder(source, given)
        if not (fewer := next(filter(None, map(folder.fold, ast.walk(folder.tree))), None)):
            return source
        source = fewer


class _Folder:
    def __init__(self, source: str, given: Mapping[str, object]) -> None:
        self.tree = ast.parse(source)
        self._source, self._given = source, given
        self._lines = source.splitlines(keepends=True)
        self._starts = [0, *accumulate(map(len, self._lines))]

    def fold(self, node: ast.AST) -> str | None:
        """The source with this node decided, if it can be."""
        match node:
            case ast.If(test=test) if (holds := self._decided(test)) is not None:
                return self._branch(node, holds)
            case ast.IfExp(test, yes, no) if (holds := self._decided(test)) is not None:
                return self._replaced(node, self._text(yes if holds else no))
            case ast.If(test=ast.BoolOp(ast.And(), [first, second, *more]) as test) if (
                holds := self._decided(first)
            ) is not None:
                rest = self._source[self._span(first)[1] : self._span(test)[1]].partition(" and ")[
                    2
                ]
                return self._replaced(
                    test, (rest if more else self._text(second)) if holds else "False"
                )
        return None

    def _decided(self, test: ast.expr) -> bool | None:
        if any(isinstance(n, ast.Name) and n.id not in self._given for n in ast.walk(test)):
            return None
        # The condition is a part's own text. What is given stays data.
        return bool(eval(compile(ast.Expression(test), "", "eval"), dict(self._given)))

    def _branch(self, node: ast.If, holds: bool) -> str:
        lines, first, last = self._lines, node.lineno - 1, node.end_lineno
        margin, end_of_body = " " * node.col_offset, node.body[-1].end_lineno
        rest = "".join(lines[end_of_body:last]).lstrip("\n")
        if lines[first].lstrip().startswith("elif"):
            kept = f"{margin}else:\n{''.join(lines[first + 1 : end_of_body])}" if holds else rest
        elif holds:
            kept = indent(dedent("".join(lines[node.test.end_lineno : end_of_body])), margin)
        elif rest.lstrip().startswith("elif"):
            kept = rest.replace("elif", "if", 1)
        else:
            kept = indent(dedent(rest.partition("\n")[2]), margin)
        return "".join((*lines[:first], kept, *lines[last:]))

    def _span(self, node: ast.expr) -> tuple[int, int]:
        assert node.end_lineno and node.end_col_offset
        start, end = self._starts[node.lineno - 1], self._starts[node.end_lineno - 1]
        return start + node.col_offset, end + node.end_col_offset

    def _text(self, node: ast.expr) -> str:
        return self._source[slice(*self._span(node))]

    def _replaced(self, node: ast.expr, text: str) -> str:
        start, end = self._span(node)
        return self._source[:start] + text + self._source[end:]
