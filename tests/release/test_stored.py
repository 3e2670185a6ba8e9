"""What each release stored opens whole: its files, and its pickles and states of buffers and samplers.

A failure here is a fault in the package. Never make the frozen files or their values again.
"""

import pytest

import replaycli
from tests.release import stored


@pytest.mark.parametrize(**stored.cases("files"))
def test_a_file_has_its_rows_and_metadata(release, name, tmp_path):
    case = release.expected["files"][name]
    with replaycli.open(release.unpack(case["source"], tmp_path)) as buffer:
        stored.assert_as_frozen(stored.observe_file(buffer), case["seen"])


@pytest.mark.parametrize(**stored.cases("resumed"))
def test_a_live_file_resumes_under_its_own_rules(release, name, tmp_path):
    case = release.expected["resumed"][name]
    stored.assert_as_frozen(stored.observe_resuming(release.unpack(name, tmp_path), case["rows"]), case["seen"])


@pytest.mark.parametrize(**stored.cases("buffers"))
def test_a_pickled_buffer_has_its_rows_and_metadata(release, name, tmp_path):
    case = release.expected["buffers"][name]
    release.unpack(case["source"], tmp_path)
    with release.unpickle(f"buffers/{name}.pkl", tmp_path) as buffer:
        assert isinstance(buffer, replaycli.Buffer)
        stored.assert_as_frozen(stored.observe_file(buffer), case["seen"])


@pytest.mark.sweep(16)
@pytest.mark.parametrize(**stored.cases("samplers"))
def test_a_pickled_sampler_draws_what_the_original_drew_next(release, name, tmp_path):
    case = release.expected["samplers"][name]
    release.unpack(case["source"], tmp_path)
    sampler = release.unpickle(f"samplers/{name}.pkl", tmp_path)
    assert isinstance(sampler, getattr(replaycli, case["recipe"]["sampler"]))
    with sampler.buffer:
        stored.assert_as_frozen(stored.observe_sampler(sampler), case["seen"])


@pytest.mark.sweep(16)
@pytest.mark.parametrize(**stored.cases("states"))
def test_a_sampler_with_a_stored_state_draws_what_the_original_drew_next(release, name, tmp_path):
    case = release.expected["states"][name]
    with replaycli.open(release.unpack(case["source"], tmp_path), case["mode"]) as buffer:
        sampler = stored.make_sampler(buffer, case["recipe"], seed=9999)
        sampler.load_state_dict(release.unpickle(f"states/{name}.pkl", tmp_path))
        stored.assert_as_frozen(stored.observe_sampler(sampler), case["seen"])


@pytest.mark.parametrize("release", stored.releases(), ids=lambda release: release.folder.name)
def test_a_pickled_live_sampler_follows_a_new_writer(release, tmp_path):
    path = release.unpack("killed-ring-writer-uniform.h5", tmp_path)
    sampler = release.unpickle("samplers/killed-ring-writer-uniform.pkl", tmp_path)
    with replaycli.open(path, "a") as live:
        row = {name: live[0][name] for name in live.fields if not name.startswith("episode_")} | {"actions": -7}
        live.clear()
        live.add(**row)
        assert sampler.sample(3)["actions"].tolist() == [-7] * 3
        with pytest.raises(replaycli.UsageError):
            sampler.buffer.add(**row)
