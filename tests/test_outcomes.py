"""The record of a step says the same of every kind of vector env, in every autoreset mode."""

from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import ClipReward, RecordEpisodeStatistics
from hypothesis import given
from hypothesis import strategies as st

import envkit
from envkit.outcomes import stepper_for
from envkit.vec import DummyVecEnv, VecMonitor, VecNormalize, VecToTorch, VecWrapper
from envkit.wrappers import Monitor
from tests.rollout.envs import MODES, Fragile, Ladder, constant

FNS = [lambda: Monitor(Ladder(1)), lambda: Monitor(Ladder(3))]
ACTIONS = np.zeros(2, int)


def sb3(adapted, mode):
    from stable_baselines3.common.vec_env import DummyVecEnv as Theirs

    return envkit.adapters.to_sb3(DummyVecEnv(FNS, autoreset=mode)) if adapted else Theirs(FNS)


KINDS = {
    "envkit": lambda mode: DummyVecEnv(FNS, autoreset=mode, copy=False),
    "wrapped": lambda mode: VecToTorch(VecNormalize(VecMonitor(DummyVecEnv(FNS, autoreset=mode)), obs=False)),
    "gymnasium": lambda mode: SyncVectorEnv(FNS, autoreset_mode=AutoresetMode[mode.upper()]),
    "gymnasium, wrapped": lambda mode: VecWrapper(SyncVectorEnv(FNS, autoreset_mode=AutoresetMode[mode.upper()])),
    "sb3": partial(sb3, False),
    "to_sb3": partial(sb3, True),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_row_tells_the_same_story(kind, mode):
    stepper, story = stepper_for(KINDS[kind](mode)), []
    assert stepper.reset().began.all()
    for _ in range(9):
        outcome = stepper.step(ACTIONS)
        if outcome.moved[1]:
            story.append(outcome.raw_rewards[1])
        if outcome.ended[1]:
            story.append((outcome.last_observations[1].tolist(), outcome.last_infos[1]["t"], outcome.scores[1]))
        if stepper.needs_resets and outcome.ended_rows:
            outcome = stepper.reset(mask=outcome.ended)
        if outcome.began[1]:
            story.append((outcome.observations[1].tolist(), outcome.info(1)["t"]))
    assert story[:11] == [1, 2, 3, ([0, 3], 3, (6, 3)), ([1, 0], 0), 1, 2, 3, 4, ([1, 4], 4, (10, 4)), ([2, 0], 0)]


@pytest.mark.parametrize("mode", MODES)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([[1, 0], [0, 1], [1, 1]])), min_size=15, max_size=25))
def test_the_masks_match_what_the_envs_did_under_masked_steps_and_resets(mode, script):
    stepper = stepper_for(VecWrapper(DummyVecEnv([partial(Ladder, 1), partial(Ladder, 2)], autoreset=mode)))
    stepper.reset()
    for kind, mask in script:
        before = np.array([(env.steps, env.episode) for env in stepper.envs.envs])
        outcome = stepper.step(ACTIONS, np.array(mask, bool)) if kind else stepper.reset(mask=np.array(mask, bool))
        changes = [(env.steps, env.episode) for env in stepper.envs.envs] - before
        assert changes.T.tolist() == [outcome.moved.tolist(), outcome.began.tolist()]
        if stepper.needs_resets and outcome.ended_rows:
            stepper.reset(mask=outcome.ended)


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("mode", MODES)
def test_a_crash_is_a_failed_ending_with_no_score(tmp_path, mode, backend):
    (fuse := tmp_path / "fuse").touch()
    backend = "subproc" if backend == "mixed" else backend
    with envkit.make_vec(partial(Fragile, fuse), on_error="restart", autoreset=mode, backend=backend) as envs:
        stepper = stepper_for(envs)
        stepper.reset()
        first, second = stepper.step([0]), stepper.step([0])
    assert [each.failed[0] and each.restarted[0] and each.ended[0] for each in (first, second)] == [False, True]
    assert (second.last_observations, second.scores) == ({0: [1]}, {})


class OlderStatistics(RecordEpisodeStatistics):
    """Counts as before Gymnasium 1.4: in every mode, the step after an ending is taken for a reset."""

    def __init__(self, envs):
        super().__init__(envs)
        self._autoreset_mode = AutoresetMode.NEXT_STEP


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("statistics", [RecordEpisodeStatistics, OlderStatistics])
def test_gymnasiums_episode_statistics_give_the_right_scores(statistics, mode):
    envs = ClipReward(statistics(SyncVectorEnv([partial(Ladder, 2), Ladder], autoreset_mode=mode)), 0, 1)
    result = envkit.evaluate(constant(envs), envs, 6)
    assert (result.returns.tolist(), result.lengths.tolist()) == ([3, 6, 6, 10, 3, 6], [2, 3, 3, 4, 2, 3])
