import inspect
import json
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from envkit.rollout import Trajectories, Trajectory
from envkit.testing import Wander
from envkit.wrappers import RecordTrajectory
from tests.wrappers import playing

SAMPLE = Path(__file__).parents[1] / "samples" / "trajectories-v1.npz"


def episode(length):
    steps = np.arange(length + 1)
    observations = {"a/b": steps.astype(np.float16), "pair": (steps.astype(np.uint8), np.array(["é"] * (length + 1)))}
    return Trajectory(observations, -steps[1:], steps[1:] / 2, length == 2, length != 2, 10.0 * length)


TWO = Trajectories([episode(2), episode(4)])


def same(first, second):
    return data_equivalence([astuple(t) for t in first], [astuple(t) for t in second], exact=True)


def test_a_file_gives_back_values_types_and_nesting(tmp_path):
    TWO.save(tmp_path / "new" / "data")
    assert same(Trajectories.load(tmp_path / "new" / "data"), TWO)
    with np.load(tmp_path / "new" / "data", allow_pickle=False) as arrays:
        assert not any(arrays[name].dtype.hasobject for name in arrays)


def test_seeds_successes_and_text_are_kept_exactly(tmp_path):
    texts = ("", "naïve → 日本", "ends in a null\0", "\ud800", "x" * 5000)
    data = [
        Trajectory({"words": texts}, np.array(texts[1:], object), np.zeros(4), True, False, 0.0, seed, success)
        for seed, success in [(2**100, True), (np.int64(0), np.False_), (None, None)]
    ]
    Trajectories(data).save(tmp_path / "data.npz")
    loaded = Trajectories.load(tmp_path / "data.npz")
    assert [(each.seed, each.success) for each in loaded] == [(2**100, True), (0, False), (None, None)]
    assert all(each.observations == {"words": texts} and tuple(each.actions) == texts[1:] for each in loaded)


def recorded(space):
    env = RecordTrajectory(Wander(space))
    return Trajectories(playing.episode(env, seed=seed).infos[-1]["trajectory"] for seed in range(3))


@pytest.mark.parametrize("space", [spaces.Text(9), spaces.Tuple([spaces.Text(9), spaces.Discrete(3)])])
def test_text_from_the_recording_wrapper_is_saved(tmp_path, space):
    recorded(space).save(tmp_path / "data.npz")
    assert same(Trajectories.load(tmp_path / "data.npz"), recorded(space))


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_a_saved_space_keeps_its_dtype(tmp_path, dtype):
    parts = [spaces.MultiDiscrete([3, 4], dtype), spaces.Box(0, 9, (2,), dtype), spaces.MultiBinary([2, 2])]
    if "dtype" in inspect.signature(spaces.Discrete).parameters:
        parts.append(spaces.Discrete(3, start=1, dtype=dtype))
    Trajectories(recorded(space := spaces.Tuple(parts)), space).save(tmp_path / "data.npz")
    loaded = Trajectories.load(tmp_path / "data.npz").observation_space
    assert loaded == space and [part.dtype for part in loaded] == [part.dtype for part in space]


@pytest.mark.parametrize("space", [spaces.Sequence(spaces.Discrete(3)), spaces.Graph(spaces.Discrete(2), None)])
def test_values_without_a_shape_are_named(tmp_path, space):
    with pytest.raises(TypeError, match="Cannot save observations"):
        recorded(space).save(tmp_path / "data.npz")


def test_the_first_format_still_loads():
    assert same(Trajectories.load(SAMPLE), TWO)


def test_statistics_and_slices():
    stats = TWO.stats()
    assert (stats["episodes"], stats["steps"], stats["length_max"]) == (2, 6, 4)
    assert (stats["return_mean"], stats["return_min"], stats["raw_return_std"]) == (3.25, 1.5, 10)
    assert TWO[1:].raw_returns.tolist() == [40] and len(TWO[-1]) == 4
    assert "return 3.25 +/- 1.75, raw return 30.00 +/- 10.00" in repr(TWO)
    with pytest.raises(ValueError, match="no trajectories"):
        TWO[:0].stats()


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"header": json.dumps({"format": "envkit.trajectories", "version": 3})}, "version 3.*upgrade"),
        ({"header": "{}"}, "did not write it"),
        ({"lengths": np.array([2, 3])}, "rows"),
        ({"rewards": np.array([None] * 6)}, "pickle"),
    ],
)
def test_a_file_that_is_not_right_is_refused(tmp_path, changes, text):
    with np.load(SAMPLE) as arrays:
        np.savez(tmp_path / "bad.npz", **{**arrays, **changes})
    with pytest.raises(ValueError, match=f"bad.npz.*{text}"):
        Trajectories.load(tmp_path / "bad.npz")


def test_damage_is_refused_or_harmless(tmp_path):
    data, path = SAMPLE.read_bytes(), tmp_path / "damaged.npz"
    for at in range(0, len(data), 17):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :]):
            path.write_bytes(damaged)
            try:
                loaded = Trajectories.load(path)
            except ValueError as error:
                assert "damaged.npz" in str(error)
            else:
                assert same(loaded, TWO)


@pytest.mark.parametrize(
    ("actions", "error", "text"), [(np.array([None, {}]), TypeError, "pickle"), (np.zeros(3), ValueError, "rows")]
)
def test_a_failed_save_keeps_the_old_file(tmp_path, actions, error, text):
    TWO.save(tmp_path / "data.npz")
    with pytest.raises(error, match=text):
        Trajectories([replace(episode(2), actions=actions)]).save(tmp_path / "data.npz")
    assert same(Trajectories.load(tmp_path / "data.npz"), TWO)
