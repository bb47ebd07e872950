"""Cases in which other vector envs hand back wrong data without a word."""

import copy
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from envkit import EnvError
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv
from tests.vec.conftest import with_threads
from tests.vec.envs import Echo, Faulty, NeedsTwo, Says, Walk
from tests.vec.same import assert_same


def test_an_env_that_reuses_its_array_and_info(vec, backend):
    envs = vec([partial(Count, 3, reuse=True)] * 2, backend)
    envs.reset()
    results = [envs.step([0, 0]) for _ in range(4)]
    assert [result[0][:, 0].tolist() for result in results] == [[1, 1], [2, 2], [0, 0], [1, 1]]
    infos = results[2][4]
    assert [final.tolist() for final in infos["final_obs"]] == [[3], [3]]
    assert (infos["final_info"]["t"].tolist(), infos["t"].tolist()) == ([3, 3], [0, 0])


def test_kept_results_never_change(vec, backend):
    space = spaces.Dict(a=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Sequence(spaces.Discrete(9), stack=True)]))
    envs = vec([lambda: Echo(copy.deepcopy(space))] * 2, backend)
    envs.reset(seed=0)
    kept = envs.step(envs.action_space.sample())
    expected = copy.deepcopy(kept)
    for _ in range(4):
        envs.step(envs.action_space.sample())
    envs.close()
    assert_same(kept, expected)
    assert all(array.flags.writeable and array.flags.owndata for array in (kept[0]["a"][0], *kept[1:4]))


def test_views_are_safe_to_read_after_close():
    with DummyVecEnv([Count] * 2, copy=False) as envs:
        view, _ = envs.reset()
        envs.step([0, 0])
    assert view.tolist() == [[1], [1]]


def test_an_env_may_keep_and_change_its_action(vec, backend):
    class Hoarder(gymnasium.Wrapper):
        kept = ()

        def step(self, action):
            self.kept += (action,)
            action *= 2
            return super().step(action)

    envs = vec([lambda: Hoarder(Echo(spaces.Box(0, 9, (1,))))] * 2, backend)
    envs.reset()
    actions = np.ones((2, 1), np.float32)
    envs.step(actions)
    envs.step(actions * 3)
    assert np.array(envs.get_attr("kept")).tolist() == [[[2], [6]]] * 2
    assert actions.tolist() == [[1], [1]]


def test_the_callers_classes_are_never_rewritten(vec, backend):
    class Stats:
        limit = 1

    envs = vec([partial(Says, info=lambda: {"stats": Stats()})] * 2, backend)
    envs.reset()
    Stats.limit = 99
    assert all(isinstance(stats, Stats) for stats in envs.step([0, 0])[4]["stats"])
    assert Stats.limit == 99


@with_threads
def test_mixed_infos(vec, backend):
    given_infos = [
        {},
        {"x": 1, "text": None, "ragged": np.arange(2), "big": 2**70, "mixed": {"a": 1}, "wide": np.zeros(2, np.int8)},
        {"x": 0.5, "text": "hi", "ragged": np.arange(3), "big": 1, "mixed": 7, "wide": np.full(2, 0.25), "set": {1}},
    ]
    envs = vec([partial(Says, info=info) for info in given_infos], backend)
    envs.reset()
    infos = envs.step([0] * 3)[4]
    assert infos["x"].tolist() == [0, 1, 0.5]
    assert infos["_x"].tolist() == infos["_text"].tolist() == [False, True, True]
    assert infos["text"].tolist() == [None, None, "hi"]
    assert [part.tolist() for part in infos["ragged"][1:]] == [[0, 1], [0, 1, 2]]
    assert infos["big"].tolist() == [None, 2**70, 1]
    assert infos["mixed"].tolist() == [None, {"a": 1}, 7]
    assert infos["wide"].tolist() == [[0, 0], [0, 0], [0.25, 0.25]]
    assert infos["set"].tolist() == [None, None, {1}]


@pytest.mark.parametrize(("whole", "dtype"), [(1, np.float64), (2**53, np.float64), (2**53 + 1, object)])
def test_an_integer_beside_a_float_is_not_rounded(whole, dtype):
    with DummyVecEnv([partial(Says, info={"cost": cost}) for cost in (whole, 0.5)]) as envs:
        envs.reset()
        costs = envs.step([0, 0])[4]["cost"]
    assert costs.tolist() == [whole, 0.5] and costs.dtype == dtype


NUMBERS = st.one_of(
    st.integers(-(2**65), 2**65),
    st.floats(allow_nan=False),
    st.booleans(),
    st.floats(allow_nan=False, width=16).map(np.float16),
    st.floats(allow_nan=False, width=32).map(np.float32),
    st.integers(0, 255).map(np.uint8),
    st.integers(0, 2**64 - 1).map(np.uint64),
)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), NUMBERS), min_size=1, max_size=4), st.booleans())
def test_no_number_in_an_info_changes(given_infos, alike):
    given_infos = given_infos[:1] * 3 if alike else given_infos
    with DummyVecEnv([partial(Says, info=info) for info in given_infos]) as envs:
        envs.reset()
        infos = envs.step([0] * len(given_infos))[4]
    for key in {key for info in given_infos for key in info}:
        assert infos[f"_{key}"].tolist() == [key in info for info in given_infos]
        found = [np.asarray(value).item() for value in infos[key][infos[f"_{key}"]]]
        assert found == [np.asarray(info[key]).item() for info in given_infos if key in info]


def test_a_list_in_an_info_is_a_copy(vec, backend):
    class Diary(Count):
        def step(self, action):
            self.days = getattr(self, "days", [])
            self.days.append(self.t)
            return *super().step(action)[:4], {"days": self.days}

    envs = vec([Diary] * 2, backend)
    envs.reset()
    first = envs.step([0, 0])[4]
    envs.step([0, 0])
    assert first["days"].tolist() == [[0], [0]]


BAD_RESULTS = [
    ({"observation": np.zeros(3, np.uint8)}, r"shape \(2,\).*shape \(3,\)"),
    ({"observation": np.zeros(1, np.uint8)}, "shape"),
    ({"observation": 5}, "shape"),
    ({"observation": None}, "shape"),
    ({"observation": np.array([300.7, 1])}, "300.7.*uint8"),
    ({"observation": np.array([-1, 1])}, "-1.*uint8"),
    ({"observation": np.array([np.nan, 1])}, "nan.*uint8"),
    ({"observation": np.array([300, 1]), "terminated": True}, "300.*uint8"),
    ({"observation": ["a", "b"]}, "real numbers"),
    ({"reward": None}, "reward"),
    ({"reward": np.ones(2)}, "reward"),
    ({"terminated": np.ones(2)}, "ambiguous"),
    ({"info": [1]}, "info must be a dict"),
    ({"info": [1], "terminated": True}, "info must be a dict"),
    ({"info": lambda: {"lock": threading.Lock()}}, "info cannot be pickled.*lock"),
    ({"info": lambda: {"odd": NeedsTwo(1, 2)}}, "cannot be unpickled"),
]


def test_bad_results_name_their_env(vec, backend):
    envs = vec([Says] * 3, backend)
    good = envs.get_attr("result", 1)[0]
    for change, message in BAD_RESULTS:
        envs.reset()
        envs.set_attr("result", good | change, indices=[1])
        with pytest.raises(EnvError, match=f"Env 1 .*{message}") as caught:
            envs.step([0] * 3)
        assert caught.value.index == 1


@pytest.mark.parametrize(
    ("space", "value", "stored"),
    [
        (spaces.Box(0, 1, (1,)), np.array([0.1]), [np.float32(0.1)]),
        (spaces.Box(0, 1, (1,)), [np.inf], [np.inf]),
        (spaces.Box(0, 255, (1,), np.uint8), np.array([255.0]), [255]),
        (spaces.Box(0, 9, (2,), np.float32), np.arange(4, dtype=np.float32)[::-2], [3, 1]),
        (spaces.Box(0, 9, (2,), np.float32), np.array([3, 1], ">f4"), [3, 1]),
        (spaces.Box(0, 9, (2,), np.float32), np.array([3, 1], np.int32), [3, 1]),
        (spaces.Box(0, 9, (2,), np.float16), np.array([3, 1], np.float16), [3, 1]),
        (spaces.Box(0, 9, (2,), np.int64), np.array([3, 1], np.longlong), [3, 1]),
        (spaces.Box(0, 9, (2,), np.float32), np.zeros((2, 1), np.float32), None),
        (spaces.Box(0, 9, (1,), np.float32), np.zeros((), np.float32), None),
        (spaces.Box(0, 9, (1,), np.int64), np.zeros(1, "datetime64[s]"), None),
        (spaces.Discrete(3), np.int8(2), 2),
        (spaces.Box(0, 1, (1,)), np.array([1e300]), None),
        (spaces.Discrete(3), 1.5, None),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 1}, None),
        (spaces.Tuple([spaces.Discrete(2)]), (1, 1), None),
    ],
)
def test_which_observations_fit(space, value, stored):
    with DummyVecEnv([partial(Says, space, observation=value)]) as envs:
        envs.reset()
        if stored is None:
            with pytest.raises(EnvError, match="observation"):
                envs.step([0])
        else:
            assert envs.step([0])[0].tolist() == [stored]


def test_set_attr_reaches_the_base_env_under_wrappers(vec, backend):
    envs = vec([lambda: gymnasium.Wrapper(gymnasium.Wrapper(gymnasium.Wrapper(Faulty())))] * 3, backend)
    envs.set_attr("gain", 5, indices=[1])
    assert envs.apply(lambda env: env.unwrapped.gain) == (1, 5, 1)
    envs.set_attr("gain", [7, 8], indices=np.array([2, 0]))
    assert envs.get_attr("gain") == (8, 5, 7)
    assert envs.call("add", 10, second=100, indices=[2, 1]) == (117, 115)
    assert envs.call("gain", indices=0) == (8,)
    assert envs.get_attr("gain", indices=[]) == ()


def test_an_env_without_spec_or_metadata(vec, backend):
    class Bare(Count):
        metadata = spec = None

    envs = vec([Bare] * 2, backend)
    envs.reset()
    assert envs.step([0, 0])[1].tolist() == [1, 1]
    assert list(envs.metadata) == ["autoreset_mode"]


def test_step_masked_moves_only_some(vec, backend):
    envs = vec([partial(Count, 2)] * 3, backend, autoreset="next_step")
    envs.reset()
    envs.step([0] * 3)
    envs.step_masked([0, 99, 99], [True, False, False])
    observations, rewards, terminated, _, infos = envs.step_masked([99, 99, 1], np.array([False, False, True]))
    assert observations[:, 0].tolist() == [2, 1, 2]
    assert rewards.tolist() == [0, 0, 1]
    assert terminated.tolist() == infos["_t"].tolist() == [False, False, True]
    assert envs.step([0] * 3)[0][:, 0].tolist() == [0, 2, 0]


def test_step_async_takes_its_actions_at_once(vec, backend):
    envs, twin = vec([Walk] * 2, backend, seed=0), DummyVecEnv([Walk] * 2, seed=0)
    assert_same(envs.reset(), twin.reset())
    actions = np.array([0, 2])
    envs.step_async(actions)
    actions[:] = 1
    assert_same(envs.step_wait(), twin.step([0, 2]))
