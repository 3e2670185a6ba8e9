"""The whitelist: each form of syntax that an expression may use, turned into a checked term."""

import ast
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from replaycli.expressions import terms
from replaycli.expressions.errors import SpanError, suggestion
from replaycli.expressions.names import look_up
from replaycli.expressions.parsing import SyntaxTree
from replaycli.expressions.terms import BOOL, FUNCTIONS, INT, Compute, Term, apply, constant, reduces_one_value
from replaycli.schema import NUMERIC_KINDS, Field, is_tuple, keys_of, members

Group: TypeAlias = str
Index: TypeAlias = int | slice | list[int] | EllipsisType | None

CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}

_ARITHMETIC: dict[type, Compute] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FLOATING: dict[type, Compute] = {ast.Div: np.divide, ast.Pow: np.power}
_LOGIC: dict[type, Compute] = {
    ast.And: np.logical_and,
    ast.BitAnd: np.logical_and,
    ast.Or: np.logical_or,
    ast.BitOr: np.logical_or,
}
_COMPARISONS: dict[type, Compute] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


class Builder:
    """Checks a syntax tree against some fields, and builds its term."""

    def __init__(self, tree: SyntaxTree, fields: Mapping[str, Field]) -> None:
        self._tree = tree
        self._fields = fields
        self.warnings: list[str] = []

    def term(self, node: ast.expr) -> Term:
        """The node's term. A name for a whole group of fields is refused."""
        found = self._term_or_group(node)
        if isinstance(found, Term):
            return found
        example = members(found, self._fields)[0]
        raise SpanError(f"{found} is a group of fields; pick one, such as {example}", self._tree.span(node))

    @contextmanager
    def _at(self, node: ast.expr) -> Iterator[None]:
        """Place at `node` any error that has no place yet."""
        try:
            yield
        except SpanError as error:
            error.span = error.span or self._tree.span(node)
            raise

    def _term_or_group(self, node: ast.expr) -> Term | Group:
        with self._at(node):
            match node:
                case ast.Constant(value=bool() | int() | float() as number):
                    return constant(number)
                case ast.Constant(value=str()):
                    raise SpanError("text in quotes can only be a key, as in obs['pos']")
                case ast.Name():
                    return self._name(self._tree.text_of(node).strip("`"))
                case ast.Attribute():
                    return self._attribute(node)
                case ast.Subscript():
                    return self._subscript(node)
                case ast.Call():
                    return self._call(node)
                case ast.List(elts=items) | ast.Tuple(elts=items):
                    return terms.stack([self.term(item) for item in items])
                case ast.UnaryOp(op=ast.Not() | ast.Invert()):
                    return terms.predicate(np.logical_not, self._flag(node.operand))
                case ast.UnaryOp():
                    return terms.arithmetic(_ARITHMETIC[type(node.op)], self.term(node.operand))
                case ast.BinOp():
                    return self._binary(node)
                case ast.BoolOp():
                    return terms.logic(_LOGIC[type(node.op)], *[self._flag(value) for value in node.values])
                case ast.Compare():
                    return self._compare(node)
                case ast.IfExp():
                    return terms.choice(self._flag(node.test), self.term(node.body), self.term(node.orelse))
            raise SpanError("this is not part of the expression language")

    def _name(self, name: str) -> Term | Group:
        if not members(name, self._fields):
            if name in CONSTANTS:
                return constant(CONSTANTS[name])
            if name in FUNCTIONS:
                raise SpanError(f"{name} is a function; write {name}({FUNCTIONS[name].parameters})")
        path = look_up(name, self._fields)
        if path not in self._fields:
            return path
        field = self._fields[path]
        if field.dtype.kind not in NUMERIC_KINDS or field.size == 0:
            raise SpanError(f"{path} is {field}, which holds no numbers")
        return Term(field, name=path)

    def _flag(self, node: ast.expr, hint: str = "") -> Term:
        term = self.term(node)
        if term.field.dtype != BOOL:
            text = self._tree.text_of(node)
            problem = f"expected true or false, but {text} is {term.field}; {hint or f'compare it, as in {text} != 0'}"
            raise SpanError(problem, self._tree.span(node))
        return term

    def _binary(self, node: ast.BinOp) -> Term:
        kind = type(node.op)
        if kind in _LOGIC:
            hint = "& and | bind tighter than comparisons, so write 'and' and 'or', or add parentheses"
            return terms.logic(_LOGIC[kind], self._flag(node.left, hint), self._flag(node.right, hint))
        if kind in _FLOATING:
            return terms.floating(_FLOATING[kind], self.term(node.left), self.term(node.right))
        if kind in _ARITHMETIC:
            return terms.arithmetic(_ARITHMETIC[kind], self.term(node.left), self.term(node.right))
        raise SpanError("for a power, write **" if kind is ast.BitXor else "the operators are + - * / // % ** & |")

    def _compare(self, node: ast.Compare) -> Term:
        operands = [self.term(operand) for operand in (node.left, *node.comparators)]
        kinds = [type(op) for op in node.ops]
        if kinds in ([ast.In], [ast.NotIn]):
            found = terms.membership(*operands)
            return found if kinds == [ast.In] else terms.predicate(np.logical_not, found)
        if ast.Is in kinds or ast.IsNot in kinds:
            raise SpanError("write == or != in place of 'is'")
        if ast.In in kinds or ast.NotIn in kinds:
            raise SpanError("'in' can't be part of a chain of comparisons; join them with 'and'")
        return terms.comparison([_COMPARISONS[kind] for kind in kinds], operands)

    def _call(self, node: ast.Call) -> Term:
        with self._at(node.func):
            if isinstance(node.func, ast.Attribute) and node.func.attr in FUNCTIONS:
                raise SpanError(f"write the function on its own, as in {node.func.attr}(x)")
            name = self._tree.text_of(node.func)
            if name not in FUNCTIONS:
                hint = suggestion(name, FUNCTIONS) or f"; the functions are {', '.join(FUNCTIONS)}"
                raise SpanError(f"unknown function {name!r}{hint}")
        function = FUNCTIONS[name]
        if node.keywords:
            raise SpanError(f"arguments have no names here; write {name}({function.parameters})")
        arguments = [self.term(argument) for argument in node.args]
        if not function.fewest <= len(arguments) <= (function.most or len(arguments)):
            raise SpanError(f"expected {name}({function.parameters}), but got {len(arguments)} argument(s)")
        term = function.build(*arguments)
        if reduces_one_value(name, arguments):
            self.warnings.append(
                f"`{self._tree.text_of(node)}` reduces a single value, since {name} never looks beyond one row or "
                "episode; for a figure over the dataset, write in the number that replaycli inspect --json gives"
            )
        return term

    def _attribute(self, node: ast.Attribute) -> Term | Group:
        if isinstance(node.value, ast.Name) and node.value.id in ("np", "math") and node.attr in CONSTANTS:
            raise SpanError(f"write {node.attr} on its own")
        base = self._term_or_group(node.value)
        if isinstance(base, Term):
            raise SpanError(f"{self._tree.text_of(node.value)} is {base.field}, not a group with keys")
        return self._name(f"{base}/{node.attr}")

    def _subscript(self, node: ast.Subscript) -> Term | Group:
        base = self._term_or_group(node.value)
        with self._at(node.slice):
            if isinstance(base, Term):
                return self._part_of_row(base, node)
            return self._name(f"{base}/{self._key(base, node.slice)}")

    def _key(self, group: Group, node: ast.expr) -> str:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return node.value
        keys = keys_of(group, self._fields)
        if isinstance(node, ast.Slice | ast.Tuple | ast.Name):
            raise SpanError(f"{group} is a group of fields; pick one key first, as in {group}[{keys[0]!r}]")
        position = self._integer(node)
        return str(position + len(keys) if is_tuple(group, self._fields) and -len(keys) <= position < 0 else position)

    def _part_of_row(self, base: Term, node: ast.Subscript) -> Term:
        label, shape = self._tree.text_of(node.value), base.field.shape
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if any(isinstance(part, ast.Constant) and isinstance(part.value, str) for part in parts):
            raise SpanError(f"{label} is {base.field}, not a group with keys")
        if len(parts) > 1 and any(isinstance(part, ast.List) for part in parts):
            raise SpanError("a list of indices must stand alone, as in obs[[0, 2]]")
        index = (slice(None), *[self._index(part) for part in parts])
        try:
            # numpy checks the index and finds the shape, on a stand-in that takes no memory.
            result = np.broadcast_to(False, (1, *shape))[index].shape[1:]
        except (IndexError, ValueError):
            if not shape:
                raise SpanError(f"{label} is one number a row, so it takes no index") from None
            raise SpanError(f"this index does not fit {label}, whose rows have the shape {shape}") from None
        if 0 in result:
            raise SpanError(f"this selects nothing from {label}, whose rows have the shape {shape}")
        return apply(lambda array: array[index], [base], base.field.dtype, result)

    def _index(self, node: ast.expr) -> Index:
        match node:
            case ast.Constant(value=None | EllipsisType() as marker):
                return marker
            case ast.Slice():
                return slice(*[part and self._integer(part) for part in (node.lower, node.upper, node.step)])
            case ast.List():
                return [self._integer(item) for item in node.elts]
        return self._integer(node)

    def _integer(self, node: ast.expr) -> int:
        term = self.term(node)
        if term.value is None or term.field != Field(INT):
            raise SpanError("an index must be a constant integer", self._tree.span(node))
        return int(term.value[0])
