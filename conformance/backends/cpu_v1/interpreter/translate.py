"""Turns a Triton kernel's source into a plain function over the values of `language.py`."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton.language
from triton.runtime.interpreter import InterpretedFunction

from conformance.backends.cpu_v1.interpreter import language

_BUILTINS = {"range": range, "float": float, "min": min, "max": max}
_OPERATORS = {
    "_cast": language.cast,
    "_type_of": language.type_of,
    "_quotient": language.quotient,
    "_remainder": language.remainder,
    "_invert": language.invert,
}


class Unsupported(Exception):
    """The kernel needs something that only Triton's interpreter has."""


@dataclass(frozen=True)
class Program:
    function: Callable[..., Any]
    parameters: tuple[str, ...]
    constants: frozenset[str]
    defaults: dict[str, object]


def translate(kernel: InterpretedFunction) -> Program:
    program = _translate_once(kernel.fn)
    if isinstance(program, str):
        raise Unsupported(program)
    return program


@functools.cache
def _translate_once(source: Any) -> Program | str:
    """A failure is kept too, as its reason."""
    try:
        return _translate(source)
    except Unsupported as reason:
        return str(reason)


def _translate(source: Any) -> Program:
    lines, first_line = inspect.getsourcelines(source)
    module = ast.parse(textwrap.dedent("".join(lines)))
    # Tracebacks then point at vLLM's own lines.
    ast.increment_lineno(module, first_line - 1)
    definition = module.body[0]
    assert isinstance(definition, ast.FunctionDef)

    parameters = definition.args.args
    constants = frozenset(
        parameter.arg
        for parameter in parameters
        if parameter.annotation and ast.unparse(parameter.annotation).endswith("constexpr")
    )
    for parameter in parameters:
        parameter.annotation = None
    definition.decorator_list, definition.returns = [], None

    rewriter = _Rewriter(source)
    rewriter.visit(module)
    code = compile(ast.fix_missing_locations(module), source.__code__.co_filename, "exec")
    exec(code, rewriter.namespace)
    function = rewriter.namespace[definition.name]
    names = tuple(parameter.arg for parameter in parameters)
    defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
    return Program(function, names, constants, defaults)


class _Rewriter(ast.NodeTransformer):
    """Spells out what means something else in Python, and collects the globals that are used."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.namespace: dict[str, Any] = dict(_OPERATORS)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id not in self._source.__code__.co_varnames:
            self.namespace[node.id] = self._global(node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr == "dtype":
            return self._call("_type_of", node, node.value)
        if node.attr == "element_ty":
            return self.generic_visit(node)
        if ast.unparse(node.value) != "tl" or not hasattr(language.tl, node.attr):
            raise Unsupported(ast.unparse(node))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "to":
            if node.keywords or len(node.args) != 1:
                raise Unsupported(ast.unparse(node))
            return self._call("_cast", node, node.func.value, *node.args)
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.FloorDiv):
            return self._call("_quotient", node, node.left, node.right)
        if isinstance(node.op, ast.Mod):
            return self._call("_remainder", node, node.left, node.right)
        return self.generic_visit(node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Invert):
            return self._call("_invert", node, node.operand)
        return self.generic_visit(node)

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        """Triton's values are immutable, while `+=` would change an array under its other names."""
        if not isinstance(node.target, ast.Name):
            raise Unsupported(ast.unparse(node))
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        assignment = ast.Assign([node.target], ast.copy_location(value, node))
        return self.visit(ast.copy_location(assignment, node))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            raise Unsupported(ast.unparse(node))
        return self.visit(ast.copy_location(ast.Assign([node.target], node.value), node))

    def _call(self, operator: str, original: ast.AST, *operands: ast.expr) -> ast.AST:
        call = ast.Call(ast.Name(operator, ast.Load()), [self.visit(o) for o in operands], [])
        return ast.copy_location(call, original)

    def _global(self, name: str) -> object:
        if name in _BUILTINS:
            return _BUILTINS[name]
        if name in self._source.__code__.co_freevars or name not in self._source.__globals__:
            raise Unsupported(name)
        value = self._source.__globals__[name]
        if value is triton.language:
            return language.tl
        if isinstance(value, InterpretedFunction):
            return translate(value).function
        if isinstance(value, triton.language.constexpr):
            value = value.value
        if isinstance(value, int | float):
            return value
        raise Unsupported(name)
