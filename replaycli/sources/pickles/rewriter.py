"""Rewrites runs of opcodes: those that hash become calls of checked code, and repeated arrays are made directly."""

import pickle
import re
from collections import deque
from collections.abc import Iterator
from itertools import accumulate, chain, compress, islice, pairwise, repeat
from typing import Any

from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.dtypes import ArrayLayout
from replaycli.sources.pickles.opcodes import CALLS, PROBE, call, run_pattern
from replaycli.sources.pickles.templates import ArrayTemplate, RowPart, RowTemplate, find_templates

_MOST_TEMPLATES = 16
_MOST_PARTS = 12  # arrays and intercepted opcodes in one row
_FEWEST_ROWS = 4  # that are rewritten as a matrix
_ROW_SEARCH_BYTES = 1 << 15
_LOWEST_MEMO_LIMIT = 1 << 20


class Rewriter:
    """Rewrites the pickles of one stream, and finds the templates of each as it goes."""

    def __init__(self) -> None:
        self._ready: deque[PickledArray] = deque()
        self.memo_limit = _LOWEST_MEMO_LIMIT
        """The highest memo index that a put may have. It grows with the bytes read."""
        self._probed: list[ArrayTemplate] = []
        self._layouts: dict[ArrayTemplate, ArrayLayout] = {}
        self._row: RowTemplate | None = None
        self._compile()

    def start_pickle(self) -> None:
        """Forget the templates: the memo indices in them may mean other things from here on."""
        if self._probed:
            self._probed, self._layouts = [], {}
            self._compile()

    def prepare(self, position: int) -> None:
        """Get ready for opcodes up to `position`. A put takes five bytes, which bounds the indices of an honest one."""
        while self.memo_limit < position // 4:
            self.memo_limit *= 4
        if (self._compiled_limit, len(self._in_use)) != (self.memo_limit, len(self._layouts)):
            self._compile()

    def rewrite(self, data: bytes, start: int, output: list[bytes], *, fetches: bool) -> int:
        """Add the opcodes from `start` to `output`, and return where one is cut short or needs a closer look."""
        pattern, misses = self._pattern(fetches), 0
        while (match := pattern.match(data, start)) and match.lastindex != pattern.groups:
            output.append(match[1])
            start = match.end(1)
            count = self._row.rows_at(data, start) if self._row and fetches else 0
            if self._row and count >= _FEWEST_ROWS:
                opcodes, arrays = self._row.rewrite(data, start, count)
                output.append(opcodes)
                self._ready.extend(arrays)
                start, misses = start + count * self._row.width, 0
            elif self._row and not count and misses < 2 * _MOST_PARTS:  # a step towards the next regular row
                self._rewrite_matches(data[start : match.end()], output, fetches)
                start, misses = match.end(), misses + 1
            else:
                end = len(data) - self._rewrite_matches(memoryview(data)[start:], output, fetches)
                if fetches and self._in_use and not count and end - start > _ROW_SEARCH_BYTES:
                    self._row = self._find_row_template(pattern, data, start)
                return end
        assert match is not None
        output.append(match[1])
        return match.end(1)

    def rewrite_to_build(self, data: bytes, start: int, output: list[bytes], *, fetches: bool) -> int:
        """As `rewrite`, but it also stops before BUILD, and looks at no byte beyond that."""
        pattern = run_pattern(self.memo_limit, fetches, builds=False)
        while (match := pattern.match(data, start)) and match[2]:
            output += match[1], CALLS[match[2]]
            start = match.end()
        assert match is not None
        output.append(match[1])
        return match.end(1)

    def _find_row_template(self, pattern: re.Pattern[bytes], data: bytes, start: int) -> RowTemplate | None:
        """The shortest row that the opcodes from `start` repeat, or None."""
        lasts = accumulate((1 + template.keeps_put for template, _ in self._in_use), initial=1)
        by_group = dict(zip(islice(lasts, 1, None), self._in_use, strict=True))
        matches = list(islice(pattern.finditer(data, start), 3 * _MOST_PARTS))[1:]
        forms = [(match.lastindex, len(match[0])) for match in matches]
        period = next((n for n in range(1, _MOST_PARTS + 1) if len(forms) > 2 * n and forms[n:] == forms[:-n]), None)
        if period is None:
            return None
        parts, matches = [], matches[:period]
        for match, following in pairwise([*matches, matches[0]]):
            array = by_group.get(match.lastindex or 0)
            if array and array[0].data_code == pickle.BINUNICODE:
                return None  # text takes a varying number of bytes
            parts.append(RowPart(data[match.end(1) : match.end()], array, following[1]))
        return RowTemplate(parts, self.memo_limit)

    def _rewrite_matches(self, data: bytes | memoryview, output: list[bytes], fetches: bool) -> int:
        """Add as much of `data` to `output` as the pattern matches, and return the number of bytes left."""
        pattern = self._pattern(fetches)
        # One flat list, with a column for each group, is far quicker to make and to change than a match for each array.
        parts: list[Any] = pattern.split(data)
        width = pattern.groups + 1
        rest = b"".join(filter(None, parts[width - 1 :: width][-2:]))
        parts[width - 1 :: width] = [None] * (len(parts) // width)
        parts[width - 2 :: width] = map(CALLS.get, parts[width - 2 :: width])
        if fetches:
            self._make_arrays(parts, width)
        output.append(b"".join(filter(None, parts)))
        return len(rest)

    def _make_arrays(self, parts: list[Any], width: int) -> None:
        """Turn the data in the templates' columns into arrays, and put the templates' replacements there."""
        rows = list(range(len(parts) // width))
        arrays: list[PickledArray | None] = [None] * len(rows)
        first = 2
        for template, layout in self._in_use:
            column = parts[first::width]
            if template.keeps_put and template.put_at < template.data_at:
                column, parts[first + 1 :: width] = parts[first + 1 :: width], column
            made, replacement = template.arrays(layout, list(filter(None, column))), template.replacement
            for row, array in zip(compress(rows, column), made, strict=True):
                arrays[row] = array
                column[row] = replacement
            parts[first::width] = column
            first += 1 + template.keeps_put
        self._ready.extend(filter(None, arrays))

    def buffers(self, placeholder: object) -> Iterator[object]:
        """What the NEXT_BUFFER opcodes in the output take in turn: each array between two placeholders."""
        return chain.from_iterable(zip(repeat(placeholder), iter(self._ready.popleft, None), repeat(placeholder)))

    def make_probes(self, window: bytes) -> bytes:
        """Opcodes that build one array of each new template in `window`. They may run once the window itself has."""
        probes = []
        for template, sample in find_templates(window).items():
            if template not in self._probed and len(self._probed) < _MOST_TEMPLATES:
                probes += [CALLS.get(opcode, opcode) for opcode in sample]
                probes += pickle.BININT1, bytes([len(self._probed)]), pickle.TUPLE2, call(PROBE), pickle.POP
                self._probed.append(template)
        return b"".join(probes)

    def confirm_template(self, value: object, number: int) -> None:
        """Use a template whose probe built a plain array. Only the unpickler knows what its fetches refer to."""
        template = self._probed[number]
        if type(value) is PickledArray and not value.dtype.hasobject and value.layout.length == template.length:
            self._layouts[template] = value.layout

    def _pattern(self, fetches: bool) -> re.Pattern[bytes]:
        if not fetches:
            return run_pattern(self.memo_limit, False)
        return run_pattern(self.memo_limit, True, self._openings, self._template_patterns)

    def _compile(self) -> None:
        # The unpickler may add to `_layouts` between two runs, and the columns must stay those of the pattern.
        self._compiled_limit, self._in_use = self.memo_limit, list(self._layouts.items())
        self._row = None
        self._openings = tuple(dict.fromkeys(template.opening for template in self._layouts))
        self._template_patterns = tuple(template.pattern(self.memo_limit) for template in self._layouts)
