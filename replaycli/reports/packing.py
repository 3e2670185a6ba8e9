"""Values as the page reads them: arrays in the fewest bytes that hold them exactly, and text that stays text."""

import base64
import json

import numpy as np
from numpy.typing import ArrayLike

from replaycli.display import ELLIPSIS, printable, shortened

MOST_COLUMNS = 200
# From the narrowest. `assets/data.js` has an array type for each.
TYPES = ("u1", "i2", "i4", "f4", "f8")
BASE64_GROWTH = 4 / 3


def packed(values: ArrayLike) -> str:
    """`TYPE:BASE64` for a vector. As in JavaScript, whole numbers beyond 2**53 are rounded."""
    exact = np.asarray(values, np.float64)
    with np.errstate(all="ignore"):
        kind = next(own for own in TYPES if np.array_equal(exact.astype(own), exact, equal_nan=True))
        return f"{kind}:{as_base64(exact.astype(f'<{kind}').tobytes())}"


def as_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def shown(value: object, columns: int = MOST_COLUMNS) -> str:
    """A name or a label on one short line, with its control characters spelled out."""
    text = str(value)
    # Accents take no columns, but they do take bytes.
    ends = text if len(text) <= 2 * columns else f"{text[:columns]}{ELLIPSIS}{text[-columns:]}"
    return shortened(printable(ends), columns)


def as_json(value: object) -> bytes:
    """JSON that can stand in a script element: without a `<`, nothing in it can end that."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="replace")
