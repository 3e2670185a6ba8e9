"""Recognises and loads JSON files, which are read whole."""

import json
import re
from typing import Any

from replaycli.errors import InputError
from replaycli.sources.files.opened import File

JSON_WORDS = {b"true", b"false", b"null", b"NaN", b"Infinity", b"e", b"E"}
NOT_SPACE = re.compile(r"\S")


def recognises(file: File) -> bool:
    """Whether `head` starts a JSON file. Logs and Python's notation start alike, but soon have a word it lacks."""
    head = file.head
    if re.match(rb"(\xef\xbb\xbf)?\s*(\{\s*[\"}]|\[\s*[\[{\d\"tfnNI\]-])", head) is None:
        return False
    bare = re.sub(rb'"(?:[^"\\]|\\.)*(?:"|\\?$)', b"0", head, flags=re.DOTALL)
    words = re.findall(rb"[A-Za-z']+(?=[^A-Za-z'])", bare)
    return JSON_WORDS.issuperset(words) and not re.search(rb"\d +\d|\d-\d", bare)


def load(file: File) -> Any:
    """One value, or a list of them where several follow each other."""
    values, decoder, end = [], json.JSONDecoder(), 0
    try:
        text = file.stream.read().decode("utf-8-sig")
        while start := NOT_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    except UnicodeDecodeError as error:
        raise InputError(f"its JSON is not in UTF-8, at byte {error.start:,}") from error
    except ValueError as error:
        raise InputError(f"it starts as JSON, but does not go on as JSON: {error}") from error
    return values[0] if len(values) == 1 else values
