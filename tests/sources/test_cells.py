import numpy as np
import pytest

from replaycli.sources.cells import as_numbers, from_text, spellings_for
from replaycli.sources.columns import annotations_of
from replaycli.spreadsheets import as_cell, from_cell

NOON = 1_706_702_400  # 2024-01-31 12:00 UTC
SPELLED = {
    **dict.fromkeys(
        ["-1234.5", "\u22121,234.5", "(1 234,5)", "1'234.5-", "-1.2345e3", "-$1,234.5", "-1.234,5 €"], -1234.5
    ),
    **dict.fromkeys(["np.float32(0.5)", "tensor(0.5000, device='cuda:0', grad_fn=<NegBackward0>)", "50%", ",5"], 0.5),
    **dict.fromkeys(["TRUE", "Yes", "WAHR", "np.True_", "tensor(True)"], True),
    "18446744073709551615": 2**64 - 1,
    "0.1000000000000000055511": 0.1,
    "1,23,456": 123456,
    "\uff11\uff12": 12,
    **dict.fromkeys(["2024-01-31T12:00", "2024/1/31 12:00:00", "31.01.2024 12:00", "1/31/24 12:00 PM"], NOON),
    **dict.fromkeys(["31 Jan 2024 12:00", "January 31st, 2024 at 12:00 p.m.", "Wed Jan 31 12:00:00 2024"], NOON),
    **dict.fromkeys(["2024-01-31T17:30+05:30", "31/Jan/2024:07:00:00 -0500", "2024-01-31 13:00 CET"], NOON),
    **dict.fromkeys(["2024-01-31_12-00-00", "20240131T120000", "20240131_120000"], NOON),
    "2024-02": NOON + 12 * 3600,
    "(array([1. , 2.5]), {})": (1, 2.5),
    "2024-01-31 12:00:00,25": NOON + 0.25,
    "31-Jan-24 12:00 AM": NOON - 12 * 3600,
    **dict.fromkeys(["1 days 01:00:01.5", "1 day, 1:00:01.500000", "25:00:01.5", "P1DT1H1.5S"], 90_001.5),
    "-1 days +23:59:59": -1,
    "2:30 PM": 52_200,
    **dict.fromkeys(["[1, 2.5]", "(1, 2.5)", "[1.  2.5]", "array([1. ,\n 2.5], dtype=float32)", "1.0 2.5"], (1, 2.5)),
    "[np.int64(1), tensor(2.5, requires_grad=True)]": (1, 2.5),
    "<tf.Tensor: shape=(2,), dtype=float32, numpy=array([1. , 2.5], dtype=float32)>": (1, 2.5),
    "[[1 2]\n [3 4]]": ((1, 2), (3, 4)),
    "[ True False]": (True, False),
}
TEXT = ["1_0", "0x1F", "1.2.10", "5²", "31/31/2024", "24-03-01", "2024-01-31 12:00 IST", "50:50", "[0, 5)"]
TEXT += ["[1,5 2,5]", "[1,,2]", "[[1], [2, 3]]", "exit(1)", "[" * 999, "[0.5, 9007199254740993]", "12 kg", "left"]


def values_of(text, name=""):
    return [one.value(text) for one in spellings_for(name) if one.fits(text)]


def test_spellings():
    for text, value in SPELLED.items():
        assert np.array_equal(values_of(text)[0], value), text
    assert [text for text in TEXT if values_of(text)] == []
    assert values_of("12 kg", "load (kg)")[0] == values_of("12%", "load_pct")[0] == 12


def test_strings_of_typed_formats():
    times = annotations_of(from_text("at", ["2024-01-31T12:00:00.25Z", "", "2024-01-31T13:00:00+01:00"]))
    assert times.times and times[::2].tolist() == [NOON + 0.25, NOON] and times.absent.tolist() == [False, True, False]
    assert from_text("pose", ["[1 2]", "tensor([3, 4])"])[:].tolist() == [[1, 2], [3, 4]]
    assert from_text("reward", ["1,5", "2"])[:].tolist() == [1.5, 2]
    assert from_text("done", ["no", "Y"])[:].tolist() == [False, True]
    for name, texts in [("id", ["007"]), ("at", ["31/01/2024"]), ("reward", ["1,234"]), ("reward", ["1", "abc"])]:
        assert from_text(name, texts) is None


def test_labels_as_numbers():
    np.testing.assert_array_equal(as_numbers(["", "off", "Yes", "0"]), [np.nan, 0, 1, 0])
    assert as_numbers(["1", "high"]) is None


@pytest.mark.parametrize("text", ["", "007", "true", "=1+1", "2024-01-01", "Jan 5", "'a", "a ", "-", "tensor(1)"])
def test_text_that_needs_a_mark(text):
    assert as_cell(text) == f"'{text}" and from_cell(as_cell(text)) == text
    assert as_cell("open the door") == "open the door"
