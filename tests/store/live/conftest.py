import pytest


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """A live buffer syncs its file and its folder each time that it is made, grows or closes."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
