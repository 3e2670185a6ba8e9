"""Text by the columns that it takes."""

from replaycli.display import padded, short_labels, shortened, width_of


def test_wide_characters_take_two_columns_and_accents_none():
    assert [width_of(text) for text in ("", "abc", "温度", "e\u0301")] == [0, 3, 4, 1]
    assert (padded("温", 3), padded("温", 3, left=False), padded("long", 2)) == ("温 ", " 温", "long")


def test_shortening_keeps_both_ends():
    assert [shortened("abcdefghij", width) for width in (10, 9, 8)] == ["abcdefghij", "abc...hij", "abc...ij"]
    assert shortened("一二三四五六七", 10) == "一二...七"


def test_short_labels_can_be_told_apart():
    long = [f"pick up the red block and {how} put it in the left drawer" for how in ("slowly", "gladly")]
    assert short_labels([*long, "", "up", "up "], 24) == [
        "...slowly p...eft drawer",
        "...gladly p...eft drawer",
        '""',
        "up #4",
        "up #5",
    ]
    ids = short_labels(["a" * 40 + str(number) + "b" * 40 for number in range(3)], 24)
    assert ids == [f"...aaa{number}bbbb...bbbbbbbbbb" for number in range(3)]
