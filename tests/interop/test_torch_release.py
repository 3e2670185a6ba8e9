"""`replaycli.torch` keeps the names of each release, and loads the datasets that each pickled."""

import pytest

from tests.release import stored, surface

pytest.importorskip("torch")


@pytest.mark.parametrize("release", stored.releases(), ids=lambda release: release.folder.name)
def test_nothing_of_a_release_is_lost(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert surface.losses(release.surface("surface_torch.json"), surface.describe_torch()) == []


@pytest.mark.parametrize(**stored.cases("datasets"))
def test_a_pickled_dataset_yields_what_the_original_yielded_next(release, name, tmp_path):
    case = release.expected["datasets"][name]
    release.unpack(case["source"], tmp_path)
    stored.assert_as_frozen(stored.observe_dataset(release.unpickle(f"datasets/{name}.pkl", tmp_path)), case["seen"])
