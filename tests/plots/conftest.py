import pytest

from replaycli.plots import figures, heatmap_drawing
from replaycli.store import buffer


@pytest.fixture(autouse=True)
def small_blocks_and_pictures(monkeypatch):
    monkeypatch.setattr(buffer, "MOST_BLOCK_ROWS", 8)
    monkeypatch.setattr(figures, "DOTS_PER_INCH", 40)


@pytest.fixture(params=["blank", pytest.param("drawn", marks=pytest.mark.campaign)])
def any_picture(request, monkeypatch):
    """For a test that never looks at the map. Drawing takes most of its time, so only the campaign does that."""
    if request.param == "blank":
        monkeypatch.setattr(heatmap_drawing, "draw_maps", lambda figure, **_: figure.text(0, 0, "map"))
