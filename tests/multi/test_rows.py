"""Parallel envs as rows, against the same envs stepped by hand."""

from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

pytest.importorskip("pettingzoo")

import envkit
from envkit.errors import EnvError
from envkit.logs import load_results
from tests.multi.parallel_envs import ByHand, Market, compare

MODES = ("same_step", "next_step", "disabled")


def check(make, n, steps, logs, mode="same_step", masks=False, seed=0, **options):
    references = [ByHand(make(), seed, rank) for rank in range(n)]
    for wrapper in options.get("wrappers", ()):
        references = [ByHand(wrapper(each.env), seed, rank) for rank, each in enumerate(references)]
    with envkit.make_vec(make, n, seed, logs, autoreset=mode, **{"backend": "dummy", **options}) as envs:
        assert envs.agents == tuple(references[0].names) * n and envs.num_envs == len(envs.agents)
        absent = compare(envs, references, steps, mode, masks)
    for rank, reference in enumerate(references if logs else ()):
        log = load_results(logs / f"{rank}.monitor.csv")
        assert list(zip(log["agent"], log["r"], log["l"], strict=True)) == reference.episodes != []
    return absent


@pytest.mark.parametrize(("continuous", "backend"), [(False, "dummy"), (True, "subproc")])
def test_simple_spread(continuous, backend, tmp_path):
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    make = partial(spread.parallel_env, max_cycles=7, continuous_actions=continuous)
    assert check(make, 3, 30, tmp_path, backend=backend, workers=1 if backend == "dummy" else 2) == 0


def test_knights_archers_zombies_whose_agents_die(tmp_path):
    zombies = pytest.importorskip("pettingzoo.butterfly.knights_archers_zombies_v11")
    make = partial(zombies.parallel_env, spawn_delay=2, max_zombies=30)
    assert check(make, 2, 330, tmp_path) > 0
    assert load_results(tmp_path)["l"].nunique() > 4


@settings(max_examples=30, phases=[Phase.generate], deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 4),
    st.sampled_from([0.1, 0.3, 0.7]),
    st.integers(1, 3),
    st.sampled_from(MODES),
    st.booleans(),
    st.integers(0, 2**20),
)
def test_agents_that_join_and_leave_at_random(tmp_path_factory, traders, churn, n, mode, masks, seed):
    check(partial(Market, traders, churn, 5), n, 40, tmp_path_factory.mktemp("logs"), mode, masks, seed)


@pytest.mark.parametrize(
    ("backend", "mode", "masks"),
    [("subproc", "same_step", True), ("mixed", "next_step", False), ("subproc", "disabled", False)],
)
def test_workers_give_the_same_rows(backend, mode, masks, tmp_path):
    assert check(Market, 3, 60, tmp_path, mode, masks, backend=backend, workers=2) > 0


def test_supersuit_pads_agents_whose_spaces_differ():
    supersuit, game = pytest.importorskip("supersuit"), pytest.importorskip("mpe2.simple_speaker_listener_v4")
    with pytest.raises(EnvError, match=r"'speaker_0' has Box.*'listener_0' has Box.*supersuit.pad_observations_v0"):
        envkit.make_vec(game.parallel_env, backend="dummy")
    with pytest.raises(EnvError, match=r"same action space.*'speaker_0' has Discrete\(3\).*pad_action_space_v0"):
        envkit.make_vec(game.parallel_env, backend="dummy", wrappers=["supersuit.pad_observations_v0"])
    wrappers = [supersuit.pad_observations_v0, supersuit.pad_action_space_v0, supersuit.frame_stack_v2]
    check(game.parallel_env, 2, 30, None, wrappers=wrappers)


def test_an_absent_agents_action_may_be_anything():
    with envkit.make_vec(Market, 2, 0, backend="dummy") as envs, envkit.make_vec(Market, 2, 0, backend="dummy") as twin:
        (_, infos), _ = envs.reset(), twin.reset()
        for _ in range(20):
            observations, *_, infos = envs.step(np.where(infos["alive"], 1, -1))
            np.testing.assert_array_equal(observations, twin.step(np.ones(6, int))[0])
        row = np.flatnonzero(infos["alive"])[-1]
        with pytest.raises(ValueError, match=f"holds 7 for row {row}"):
            envs.step(np.where(np.arange(6) == row, 7, 0))


def test_the_shortcut_is_taken_only_past_wrappers_that_change_no_bookkeeping():
    from pettingzoo.utils import BaseWrapper, aec_to_parallel

    spread = pytest.importorskip("mpe2.simple_spread_v4")

    class Generous(BaseWrapper):
        @property
        def rewards(self):
            return dict.fromkeys(self.env.rewards, 1.0)

    for make, layer in (spread.parallel_env, "Shortcut"), (lambda: aec_to_parallel(Generous(spread.env())), "Generous"):
        with envkit.make_vec(make, backend="dummy") as envs:
            assert type(envs.envs[0].aec_env).__name__ == layer
        check(make, 1, 3, None)
