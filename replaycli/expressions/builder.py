"""The whitelist: each form of syntax that an expression may use, turned into a checked term."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from replaycli.episodes.table import TOTALS_AND_PARTS
from replaycli.expressions import across, terms, text
from replaycli.expressions.errors import SpanError, suggestion, type_of
from replaycli.expressions.names import look_up, spelled
from replaycli.expressions.parsing import SyntaxTree
from replaycli.expressions.picking import RowIndex, picked
from replaycli.expressions.terms import BOOL, INT, Compute, Term, constant, reduces_one_value
from replaycli.reporting import listed
from replaycli.schema import NUMERIC_KINDS, Field, is_tuple, keys_of, members

Group: TypeAlias = str
Index: TypeAlias = int | slice | list[int] | EllipsisType | None

CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}
SHOWN_NAMES = 40
FUNCTIONS = terms.FUNCTIONS | across.FUNCTIONS

_ARITHMETIC: dict[type, Compute] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_WIDER = {
    **{name: f"dataset_{name} and episode_{name}" for name in ("mean", "min", "max")},
    **{name: f"episode_{name}" for name in ("sum", "any", "all")},
}
_KNOWN_AS = {
    "cumsum": "so_far(x)",
    "cumprod": "product_so_far(x)",
    "dataset_median": "dataset_quantile(x, 0.5)",
    "episode_std": "sqrt(episode_mean((x - episode_mean(x)) ** 2))",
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
    """Checks a syntax tree against some fields, and builds its term.

    For an expression about whole episodes, those are the columns of their table, and `rows` has the rows' fields.
    """

    def __init__(self, tree: SyntaxTree, fields: Mapping[str, Field], rows: Mapping[str, Field] | None = None) -> None:
        self._tree = tree
        self._fields, self._rows = fields, rows
        # They are worded on demand, since the search for close labels takes a while.
        self.warnings: list[Callable[[], str]] = []
        self.notes: list[str] = []
        self.mentions: dict[tuple[int, int], str] = {}
        """The field that each span of the text names."""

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
        found = self._build(node)
        if isinstance(found, Term) and found.name is not None and not isinstance(node, ast.Call):
            self.mentions[self._tree.span(node)] = found.name
        return found

    def _build(self, node: ast.expr) -> Term | Group:
        with self._at(node):
            match node:
                case ast.Constant(value=bool() | int() | float() as number):
                    return constant(number)
                case ast.Constant(value=str() as words):
                    return text.literal(words)
                case ast.Name():
                    return self._name(self._tree.text_of(node).strip("`"))
                case ast.Attribute():
                    return self._attribute(node)
                case ast.Subscript():
                    return self._subscript(node)
                case ast.Call():
                    return self._call(node)
                case ast.List(elts=items) | ast.Tuple(elts=items):
                    return text.chosen(lambda *values: terms.stack(values), *map(self.term, items))
                case ast.UnaryOp(op=ast.Not() | ast.Invert()):
                    return terms.predicate(np.logical_not, self._flag(node.operand))
                case ast.UnaryOp():
                    return terms.arithmetic(_ARITHMETIC[type(node.op)], self._number(node.operand))
                case ast.BinOp():
                    return self._binary(node)
                case ast.BoolOp():
                    return terms.logic(_LOGIC[type(node.op)], *[self._flag(value) for value in node.values])
                case ast.Compare():
                    return self._compare(node)
                case ast.IfExp():
                    choice = partial(terms.choice, self._flag(node.test))
                    return text.chosen(choice, self.term(node.body), self.term(node.orelse))
            raise SpanError("this is not part of the expression language")

    def _name(self, name: str) -> Term | Group:
        if not members(name, self._fields):
            if name in CONSTANTS:
                return constant(CONSTANTS[name])
            if name in FUNCTIONS:
                raise SpanError(f"{name} is a function; write {name}({FUNCTIONS[name].parameters})")
            if name == "id" and self._rows is not None:
                return self._defined_as("episode_first(episode_ids)")
            if name in across.PER_EPISODE and TOTALS_AND_PARTS.get(name, "terminals") in self._fields:
                return self._defined_as(across.PER_EPISODE[name])
        path = look_up(name, self._fields)
        if path not in self._fields:
            return path
        field = self._fields[path]
        if field.dtype.kind not in NUMERIC_KINDS or field.size == 0:
            raise SpanError(f"{path} is {field}, which holds no numbers")
        return Term(field, name=path)

    def _defined_as(self, definition: str) -> Term:
        tree = SyntaxTree(definition, self._fields)
        return Builder(tree, self._fields).term(tree.root)

    def _flag(self, node: ast.expr, hint: str = "") -> Term:
        term = self.term(node)
        if term.field.dtype != BOOL:
            typed = self._tree.text_of(node)
            hint = hint or f"compare it, as in {_example(typed, term) if text.is_text(term) else f'{typed} != 0'}"
            problem = f"expected true or false, but {typed} is {type_of(term.field)}; {hint}"
            raise SpanError(problem, self._tree.span(node))
        return term

    def _number(self, node: ast.expr) -> Term:
        term = self.term(node)
        if text.is_text(term):
            raise self._not_a_number(node, term)
        return term

    def _not_a_number(self, node: ast.expr, term: Term) -> SpanError:
        typed, words = self._tree.text_of(node), text.texts_in(term)
        if term.value is None:
            hint = f"compare it with text, as in {_example(typed, term)}, or take its codes with int({typed})"
        elif words[0] in self._fields:
            hint = f"for the field, write {spelled(words[0])}"
        else:
            hint = "it can only be compared with a field of text, by ==, != or in"
        return SpanError(f"{typed} is text, not a number; {hint}", self._tree.span(node))

    def _binary(self, node: ast.BinOp) -> Term:
        kind = type(node.op)
        if kind in _LOGIC:
            hint = "& and | bind tighter than comparisons, so write 'and' and 'or', or add parentheses"
            return terms.logic(_LOGIC[kind], self._flag(node.left, hint), self._flag(node.right, hint))
        if kind in _FLOATING:
            return terms.floating(_FLOATING[kind], self._number(node.left), self._number(node.right))
        if kind in _ARITHMETIC:
            return terms.arithmetic(_ARITHMETIC[kind], self._number(node.left), self._number(node.right))
        raise SpanError("for a power, write **" if kind is ast.BitXor else "the operators are + - * / // % ** & |")

    def _compare(self, node: ast.Compare) -> Term:
        nodes, kinds = [node.left, *node.comparators], [type(op) for op in node.ops]
        operands = list(map(self.term, nodes))
        if ast.Is in kinds or ast.IsNot in kinds:
            raise SpanError("write == or != in place of 'is'")
        if any(map(text.is_text, operands)):
            operands = self._comparable_texts(nodes, operands, kinds)
        if kinds in ([ast.In], [ast.NotIn]):
            found = terms.membership(*operands)
            return found if kinds == [ast.In] else terms.predicate(np.logical_not, found)
        if ast.In in kinds or ast.NotIn in kinds:
            raise SpanError("'in' can't be part of a chain of comparisons; join them with 'and'")
        return terms.comparison([_COMPARISONS[kind] for kind in kinds], operands)

    def _comparable_texts(
        self, nodes: list[ast.expr], operands: list[Term], kinds: list[type[ast.cmpop]]
    ) -> list[Term]:
        """The operands of a comparison that has text in it, as codes of one table."""
        pairs = list(zip(nodes, operands, strict=True))
        if not all(map(text.is_text, operands)) or not {ast.Eq, ast.NotEq, ast.In, ast.NotIn}.issuperset(kinds):
            raise self._not_a_number(*next(pair for pair in pairs if text.is_text(pair[1])))
        if len(kinds) > 1:
            raise SpanError("text can't be part of a chain of comparisons; join them with 'and'")
        if all(operand.value is not None for operand in operands):
            raise SpanError("both sides are text in quotes; write a field's name bare, or in backticks")
        for (node, term), (_, other) in (pairs, pairs[::-1]):
            subject, labels = self._tree.text_of(node), term.field.labels or ()
            lacking = [words for words in text.texts_in(other) if words not in labels]
            self.warnings += [partial(text.why_never, subject, words, labels) for words in lacking]
        return list(text.comparable(*operands))

    def _call(self, node: ast.Call) -> Term:
        with self._at(node.func):
            if isinstance(node.func, ast.Attribute) and node.func.attr in FUNCTIONS:
                raise SpanError(f"write the function on its own, as in {node.func.attr}(x)")
            name = self._tree.text_of(node.func)
            if name not in FUNCTIONS:
                hint = f"; write {_KNOWN_AS[name]}" if name in _KNOWN_AS else suggestion(name, FUNCTIONS)
                hint = hint or f"; the functions are {', '.join(FUNCTIONS)}"
                raise SpanError(f"unknown function {name!r}{hint}")
        function = FUNCTIONS[name]
        if node.keywords:
            raise SpanError(f"arguments have no names here; write {name}({function.parameters})")
        if not function.fewest <= len(node.args) <= (function.most or len(node.args)):
            raise SpanError(f"expected {name}({function.parameters}), but got {len(node.args)} argument(s)")
        if name in across.FUNCTIONS:
            return self._across_rows(name, node)
        if name == "concat":
            return function.build(*(term for argument in node.args for term in self._members(argument)))
        arguments = list(map(self.term if function.takes_text else self._number, node.args))
        if function.build is terms.choice:
            return text.chosen(partial(terms.choice, arguments[0]), *arguments[1:])
        if text.texts_in(arguments[0]):
            raise self._not_a_number(node.args[0], arguments[0])
        term = function.build(*arguments)
        if reduces_one_value(name, arguments):
            self.warnings.append(
                lambda: (
                    f"`{self._tree.text_of(node)}` reduces a single value, since {name} never looks beyond one row or "
                    f"episode; for other rows, there are functions such as {_WIDER.get(name, 'dataset_mean')}"
                )
            )
        return term

    def _members(self, node: ast.expr) -> list[Term]:
        """The numbers of a term, or of each field of a group."""
        if isinstance(group := self._term_or_group(node), Term):
            found = [group]
        else:
            found = [Term(self._fields[name], name=name) for name in members(group, self._fields)]
        if words := next(filter(text.is_text, found), None):
            raise self._not_a_number(node, words)
        return found

    def _across_rows(self, name: str, node: ast.Call) -> Term:
        typed, outer = self._tree.text_of(node), self._fields
        if name in across.ALONG_EPISODE and self._rows is not None and outer is not self._rows:
            raise SpanError(
                f"{typed} has a value for each row, but this expression is about a whole episode; put it inside "
                "episode_first(...), episode_max(...) or the like"
            )
        self._fields = outer if self._rows is None else self._rows
        arguments = list(map(self.term if FUNCTIONS[name].takes_text else self._number, node.args))
        if name in across.OF_DATASET and across.varies_by(arguments[0]) == "episode":
            if self._rows is not None:
                arguments[0] = across.only_where(self._defined_as(across.ENDS_COMPLETE_EPISODE), arguments[0])
            elif name not in ("dataset_min", "dataset_max"):
                self.notes.append(f"in `{typed}` each row counts, so a long episode weighs more than a short one")
        self._fields = outer
        return across.call(name, typed, self._tree.span(node), arguments)

    def _attribute(self, node: ast.Attribute) -> Term | Group:
        if isinstance(node.value, ast.Name) and node.value.id in ("np", "math") and node.attr in CONSTANTS:
            raise SpanError(f"write {node.attr} on its own")
        base, key = self._term_or_group(node.value), self._tree.attribute_of(node)
        if isinstance(base, Term):
            return terms.part(base, (_dimension(key, base, self._tree.text_of(node.value)),), ())
        return self._name(f"{base}/{key}")

    def _subscript(self, node: ast.Subscript) -> Term | Group:
        base = self._term_or_group(node.value)
        with self._at(node.slice):
            if isinstance(base, Term):
                return self._part_of_row(base, node)
            return self._name(f"{base}/{self._key(base, node.slice)}")

    def _key(self, group: Group, node: ast.expr) -> str:
        if (key := _quoted_text(node)) is not None:
            return key
        keys = keys_of(group, self._fields)
        if isinstance(node, ast.Slice | ast.Tuple | ast.List | ast.Name):
            raise SpanError(f"{group} is a group of fields; pick one key first, as in {group}[{keys[0]!r}]")
        position = self._integer(node)
        return str(position + len(keys) if is_tuple(group, self._fields) and -len(keys) <= position < 0 else position)

    def _part_of_row(self, base: Term, node: ast.Subscript) -> Term:
        label, shape = self._tree.text_of(node.value), base.field.shape
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if len(parts) > 1 and any(_quoted_text(part) is not None for part in parts):
            # Names are of the only axis, so several of them are a list.
            parts = [ast.List(parts, ast.Load())]
        if len(parts) > 1 and any(isinstance(part, ast.List) for part in parts):
            raise SpanError("a list of indices must stand alone, as in obs[[0, 2]]")
        given = [self._index(part, base, label) for part in parts]
        # The constants are applied first, and leave whole each axis that a row's own index picks along.
        index = tuple(slice(None) if isinstance(own, RowIndex) else own for own in given)
        try:
            # numpy checks the index and finds the shape, on a stand-in that takes no memory.
            result = np.broadcast_to(False, (1, *shape))[(slice(None), *index)].shape[1:]
        except (IndexError, ValueError):
            if not shape:
                raise SpanError(f"{label} is one number a row, so it takes no index") from None
            raise SpanError(f"this index does not fit {label}, whose rows have the shape {shape}") from None
        if 0 in result:
            raise SpanError(f"this selects nothing from {label}, whose rows have the shape {shape}")
        found = terms.part(base, index, result)
        for place, own in reversed(list(enumerate(given))):
            if isinstance(own, RowIndex):
                found = picked(found, label, own, _axis_of(place, index, len(result)) if len(index) > 1 else None)
        return found

    def _index(self, node: ast.expr, base: Term, label: str) -> Index | RowIndex:
        match node:
            case ast.Constant(value=None | EllipsisType() as marker):
                return marker
            case ast.Slice():
                return slice(*[part and self._integer(part) for part in (node.lower, node.upper, node.step)])
            case ast.List():
                return [self._position(item, base, label) for item in node.elts]
        if _quoted_text(node) is not None:
            return self._position(node, base, label)
        term = self._number(node)
        if term.value is None:
            return RowIndex(term, self._tree.text_of(node), self._tree.span(node))
        return _constant_integer(term, self._tree.span(node))

    def _position(self, node: ast.expr, base: Term, label: str) -> int:
        with self._at(node):
            name = _quoted_text(node)
            return self._integer(node) if name is None else _dimension(name, base, label)

    def _integer(self, node: ast.expr) -> int:
        return _constant_integer(self.term(node), self._tree.span(node))


def _constant_integer(term: Term, span: tuple[int, int]) -> int:
    if term.value is None:
        raise SpanError("in a slice, a list or a group, an index must be a constant integer", span)
    if term.field != Field(INT):
        raise SpanError("a constant index must be one integer", span)
    return int(term.value[0])


def _axis_of(place: int, index: tuple[Index, ...], axes: int) -> int:
    """Which of a result's `axes` comes from the slice at this place in its index."""
    gives_axis = [not isinstance(own, int) for own in index]
    return axes - sum(gives_axis[place:]) if ... in index[:place] else sum(gives_axis[:place])


def _quoted_text(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _dimension(name: str, base: Term, label: str) -> int:
    """The position of a named dimension in a term, which was typed as `label`."""
    names = base.field.names
    if names is None:
        unnamed = ", and its dimensions have no names" if len(base.field.shape) == 1 else ""
        raise SpanError(f"{label} is {type_of(base.field)}, not a group with keys{unnamed}")
    if name not in names:
        known = listed(map(repr, names), SHOWN_NAMES)
        raise SpanError(f"{label} has no dimension {name!r}, only {known}{suggestion(name, names)}")
    return names.index(name)


def _example(typed: str, term: Term) -> str:
    """A comparison of some text with one of its own labels."""
    return f"{typed} == {text.shown(next(filter(None, term.field.labels or ()), 'text'))}"
