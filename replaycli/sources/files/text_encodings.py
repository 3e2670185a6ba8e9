"""Reads a text file of any encoding as UTF-8."""

import codecs
import re
from collections.abc import Iterator

from replaycli.errors import InputError
from replaycli.sources.files.opened import File

CHUNK_BYTES = 1 << 21
SAMPLED_CELLS = 2000
# UTF-32's mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Without a mark, by where the zeros of mostly Latin text lie.
_WIDE = {
    "utf-32-le": rb"(?:[^\0].\0\0){8}",
    "utf-32-be": rb"(?:\0\0.[^\0]){8}",
    "utf-16-le": rb"(?:[^\0]\0){8}",
    "utf-16-be": rb"(?:\0[^\0]){8}",
}
_WINDOWS = ["cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "cp932", "euc_kr", "cp950", "gb2312"]
# These decode nearly any bytes, so a guess goes by the common characters alone.
_SUPERSETS = {"euc_kr": "cp949", "gb2312": "gb18030"}
_BINARY = re.compile(r"[\0\x02-\x08\x0e-\x19]")


def is_text(file: File) -> bool:
    text = file.head.decode(_stated_encoding(file) or "latin1", "replace")
    return 20 * len(_BINARY.findall(text)) < len(text)


def rough_chunks(file: File) -> Iterator[bytes]:
    """Like `utf8_chunks`, but only good enough to recognise a table by: no error, and no guess."""
    file.stream.seek(0)
    chunks = iter(lambda: file.stream.read(CHUNK_BYTES // 16), b"")
    for text in codecs.iterdecode(chunks, _stated_encoding(file) or "utf-8", "replace"):
        yield text.removeprefix("\ufeff").encode()


def utf8_chunks(file: File, widening: int = 1) -> Iterator[bytes]:
    """The whole file, with no byte replaced. Unless it is stated, the first bytes past ASCII decide the encoding."""
    file.stream.seek(0)
    encoding, decoder, position = _stated_encoding(file), None, 0
    while True:
        chunk = file.stream.read(widening * CHUNK_BYTES) + file.stream.readline(CHUNK_BYTES)
        if not encoding and not chunk.isascii():
            encoding = _guessed_encoding(file, chunk)
        data = chunk
        # ASCII is valid UTF-8, unless it cuts a character short.
        if encoding and not (encoding == "utf-8" and chunk.isascii() and decoder and not decoder.getstate()[0]):
            decoder = decoder or codecs.getincrementaldecoder(encoding)()
            try:
                data = decoder.decode(chunk, not chunk).encode()
            except UnicodeError as error:
                raise _undecodable(file, encoding, position + getattr(error, "start", 0)) from None
        if not chunk:
            return
        yield data if position else data.removeprefix(codecs.BOM_UTF8)
        position += len(chunk)


def _stated_encoding(file: File) -> str:
    marked = (name for mark, name in _MARKS.items() if file.head.startswith(mark))
    wide = (name for name, zeros in _WIDE.items() if re.match(zeros, file.head, re.DOTALL))
    return str(file.loading.pins.get("encoding") or next(marked, "") or next(wide, ""))


def _guessed_encoding(file: File, chunk: bytes) -> str:
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(chunk)
    faults = len(re.findall("[\udc80-\udcff]", text))
    # UTF-8 with a few bad bytes is refused, since another encoding would garble all the rest.
    if not faults or len(re.findall(r"[^\0-\x7f]", text)) > 3 * faults:
        return "utf-8"
    cells = [cell for cell in dict.fromkeys(re.split(rb'[\r\n\t,;"]', chunk)) if not cell.isascii()][:SAMPLED_CELLS]
    sample, encoding = b"\n".join(cells), "cp1252"
    # Western text has its accents and signs alone or in pairs, and too few of them for statistics.
    if re.search(rb"[\x80-\xff]{3}|[\x81\x8d\x8f\x90\x9d]|[a-z][\x9f\xb3\xb9\xbf][a-z]", sample) or not re.search(
        rb"(?<![\x80-\xff])[\x80-\xff](?![\x80-\xff])|[a-z][\x80-\xff]", sample
    ):
        from charset_normalizer import from_bytes

        best = from_bytes(sample, cp_isolation=[encoding, *_WINDOWS]).best()
        encoding = _SUPERSETS.get(best.encoding, best.encoding) if best else encoding
    if not any(one.kind == "encoding" and one.data["encoding"] == encoding for one in file.loading.facts):
        file.loading.note("encoding", encoding=encoding, example=cells[0].decode(encoding, "replace")[:40])
    return encoding


def _undecodable(file: File, encoding: str, position: int) -> InputError:
    file.stream.seek(0)
    sizes = (min(CHUNK_BYTES, position - start) for start in range(0, position, CHUNK_BYTES))
    line = 1 + sum(file.stream.read(size).count(b"\n") for size in sizes)
    return InputError(
        f"line {line:,} is not valid {encoding}; if the whole file has another encoding, pass --pin encoding=NAME, "
        "such as cp1252"
    )
