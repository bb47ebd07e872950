import io
import platform
import sys
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import envkit
from envkit.testing.envs import Count
from envkit.wrappers import EpisodicLife, FireReset, Monitor, Normalize, TimeLimit
from tests.rollout.envs import MODES, Fragile, constant, warmed_up
from tests.wrappers.arcade import Arcade, EndsAtFrame


def counter(length):
    env = Count(10**6)  # So that all have the same space.
    env.length = length
    return env


def counters(lengths, **options):
    return envkit.make_vec(counter, len(lengths), env_kwargs=lambda i: {"length": lengths[i]}, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{"backend": "dummy"}, {"backend": "dummy", "monitor": False, "copy": False}])
def test_ten_episodes_on_eight_envs_do_not_favour_short_ones(mode, options):
    with counters([9, 2, 1, 4, 5, 6, 7, 30], autoreset=mode, **options) as envs:
        result = envkit.evaluate(constant(envs), envs)
    expected = [9, 2, 1, 4, 5, 6, 7, 30, 9, 2]
    assert result.returns.tolist() == result.lengths.tolist() == expected
    assert (result.mean, result.std) == (7.5, np.std(expected))
    assert str(result) == "7.50 +/- 7.97 over 10 episodes"


class Lottery(Count):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.choice([1, 9])
        return result


def test_the_mean_over_random_lengths_is_unbiased():
    with envkit.make_vec(partial(Lottery, 9), 8, seed=0, backend="dummy") as envs:
        means = [envkit.evaluate(constant(envs), envs).mean for _ in range(150)]
    # The standard error is 0.1. The first ten episodes to finish would average under 3.5.
    assert np.mean(means) == pytest.approx(5, abs=0.3)


def test_envs_that_have_given_their_share_stop(tmp_path):
    with counters([1, 20, 3], log_dir=tmp_path, backend="dummy") as envs:
        assert envkit.evaluate(constant(envs), envs, 2).returns.tolist() == [1, 20]
    assert sorted(envkit.load_results(tmp_path)["r"]) == [1, 20]


@pytest.mark.parametrize("mode", MODES)
def test_a_cap_ends_endless_episodes(mode):
    with warmed_up(counters([10**6, 2, 5], autoreset=mode, backend="dummy", normalize=True)) as envs:
        result = envkit.evaluate(constant(envs), envs, 6, max_episode_steps=5)
    assert result.returns.tolist() == result.lengths.tolist() == [5, 2, 5] * 2
    assert result.capped.tolist() == [True, False, False] * 2
    assert str(result).endswith("2 capped")


@pytest.mark.parametrize("seed", [None, 0])
def test_a_limit_outside_the_monitor_ends_episodes_with_raw_scores(seed):
    wrappers = [{"ScaleReward": {"scale": 10}}, partial(TimeLimit, max_episode_steps=4)]
    with counters([50, 2], wrappers=wrappers, backend="dummy") as envs:
        assert envkit.evaluate(constant(envs), envs, 4, seed).returns.tolist() == [4, 2, 4, 2]


def test_a_monitor_that_missed_the_ending_gets_a_warning():
    envs = SyncVectorEnv([lambda: TimeLimit(Monitor(Count(50)), 4)], autoreset_mode=AutoresetMode.SAME_STEP)
    with pytest.warns(UserWarning, match="outside the monitor"):
        assert envkit.evaluate(constant(envs), envs, 2).returns.tolist() == [4, 4]


@pytest.mark.parametrize("monitor", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_statistics_are_frozen_and_scores_are_raw(mode, monitor):
    with counters([3, 5], normalize=True, monitor=monitor, autoreset=mode, backend="dummy") as envs:
        envs.reset()
        for _ in range(3):
            envs.step(np.zeros(2, int))
        probe = np.array([[2.0]], np.float32)
        before = envs.normalize_observation(probe), envs.normalize_reward(np.ones(1))
        assert envkit.evaluate(constant(envs), envs, 4).returns.tolist() == [3, 5, 3, 5]
        assert (envs.normalize_observation(probe), envs.normalize_reward(np.ones(1))) == before
        assert envs.training
        envs.training = False
        envkit.evaluate(constant(envs), envs, 1)
        assert not envs.training


@pytest.mark.parametrize("run", [envkit.evaluate, envkit.collect])
@pytest.mark.parametrize("options", [{"normalize": True}, {"wrappers": [Normalize]}])
def test_statistics_that_have_seen_nothing_are_refused(run, options, backend):
    with counters([3, 3], backend=backend, **options) as envs:
        for _ in range(2):
            with pytest.raises(ValueError, match=r"VecNormalize\.shared"):
                run(constant(envs), envs, 2)
            envs.reset()


def test_a_second_set_plays_with_shared_statistics_or_with_rewards_alone_normalised():
    with counters([3], backend="dummy", normalize=True) as training, counters([4], backend="dummy") as second:
        assert envkit.evaluate(constant(second), envkit.vec.VecNormalize.shared(training, second), 1).mean == 4
        assert envkit.evaluate(constant(second), envkit.vec.VecNormalize(second, obs=False), 1).mean == 4


def test_normalisers_in_workers_are_frozen_and_put_back_after_an_error():
    with warmed_up(counters([3, 3], wrappers=[Normalize], monitor=False, backend="subproc")) as envs:
        seen = []

        def policy(observations):
            seen.append(envs.get_attr("training"))
            return np.zeros(2, int)

        assert envkit.evaluate(policy, envs, 2).returns.tolist() == [3, 3]
        assert set(seen) == {(False, False)}
        with pytest.raises(ZeroDivisionError):
            envkit.evaluate(lambda observations: 1 / 0, envs)
        assert envs.get_attr("training") == (True, True)


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("mode", MODES)
def test_an_episode_cut_by_a_restart_is_played_again(tmp_path, mode):
    (fuse := tmp_path / "fuse").touch()
    with envkit.make_vec(partial(Fragile, fuse), 2, on_error="restart", autoreset=mode, backend="dummy") as envs:
        assert envkit.evaluate(constant(envs), envs, 4).returns.tolist() == [4] * 4
    assert not fuse.exists()


@pytest.mark.filterwarnings("ignore:.*restart")
def test_an_env_that_never_survives_an_episode_is_an_error(tmp_path):
    (fuse := tmp_path / "fuse").touch()
    envs = envkit.make_vec(partial(Fragile, fuse, always=True), on_error="restart", backend="dummy")
    with envs, pytest.raises(envkit.EnvError):
        envkit.evaluate(constant(envs), envs)


@pytest.mark.parametrize("mode", MODES)
def test_atari_episodes_are_whole_games_with_raw_scores(tmp_path, mode):
    with envkit.make_vec("SpaceInvaders", 1, 0, tmp_path, autoreset=mode, backend="dummy") as envs:
        result = envkit.evaluate(constant(envs, 1), envs, 1)
    log = envkit.load_results(tmp_path)
    assert (result.returns.tolist(), result.lengths.tolist()) == (log["r"].tolist(), log["l"].tolist())
    assert result.mean > 100 and result.mean % 5 == 0  # Clipped rewards would count the invaders, fewer than 36.


def test_a_capped_atari_game_has_its_raw_score():
    with envkit.make_vec("SpaceInvaders", seed=0, backend="dummy") as envs:
        result = envkit.evaluate(constant(envs, 4), envs, 1, max_episode_steps=150)
        assert result.capped.all() and result.mean == envs.get_attr("episode_return")[0] >= 5


@pytest.mark.parametrize("mode", MODES)
def test_evaluation_starts_a_new_game_even_right_after_a_lost_life(mode):
    with envkit.make_vec("Breakout", seed=0, autoreset=mode, backend="dummy") as envs:
        envs.reset()
        while not envs.step(np.zeros(1, int))[2][0]:
            pass
        envkit.evaluate(constant(envs), envs, 1, max_episode_steps=1)
        assert envs.apply(lambda env: env.unwrapped.ale.lives()) == (5,)


def test_lives_without_a_monitor_get_a_warning():
    envs = envkit.make_vec("Breakout", seed=0, monitor=False, backend="dummy")
    with envs, pytest.warns(UserWarning, match="per life"):
        envkit.evaluate(constant(envs), envs, 1)


@pytest.mark.parametrize(
    ("vector", "mode"), [*((SyncVectorEnv, mode) for mode in AutoresetMode), (AsyncVectorEnv, AutoresetMode.NEXT_STEP)]
)
def test_gymnasium_vector_envs(vector, mode):
    envs = vector([partial(counter, 9), partial(counter, 2)], autoreset_mode=mode)
    result = envkit.evaluate(constant(envs), envs, 5, max_episode_steps=6)
    envs.close()
    assert result.returns.tolist() == result.lengths.tolist() == [6, 2, 6, 2, 6]


def test_gymnasium_normalisers_are_frozen_and_undone():
    inner = gymnasium.wrappers.vector.NormalizeObservation(SyncVectorEnv([partial(Count, 4)] * 2))
    envs = gymnasium.wrappers.vector.NormalizeReward(inner)
    envs.return_rms.var = np.array(9.0)
    assert envkit.evaluate(constant(envs), envs, 3).returns == pytest.approx([4, 4, 4])
    assert inner.obs_rms.count < 1 and envs.return_rms.count < 1
    assert inner.update_running_mean and envs.update_running_mean


def test_gymnasium_array_based_cartpole():
    envs = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    result = envkit.evaluate(constant(envs), envs, 9, seed=0)
    assert result.returns.tolist() == result.lengths.tolist() and len(result.returns) == 9
    assert result.lengths.min() >= 8 and result.lengths.max() <= 11  # Always pushing left topples the pole so soon.


def test_ale_vector_env(monkeypatch):
    from ale_py.vector_env import AtariVectorEnv

    monkeypatch.setattr(AtariVectorEnv, "metadata", {})  # It writes its mode into a dict that every VectorEnv shares.
    results = []
    for mode in ("NextStep", "SameStep"):
        envs = AtariVectorEnv("breakout", 1, autoreset_mode=mode, reward_clipping=False, num_threads=1)
        results.append(envkit.evaluate(constant(envs, 1), envs, 2, seed=0))
    assert results[0].lengths.tolist() == results[1].lengths.tolist()
    assert results[0].lengths.min() > 100


def test_envpool_gives_whole_games_and_raw_scores():
    if sys.version_info < (3, 11) or (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the test extra has EnvPool only on x86-64 Linux, from Python 3.11")
    import envpool

    envs = envpool.make("SpaceInvaders-v5", env_type="gymnasium", num_envs=1, episodic_life=True, reward_clip=True)
    assert envkit.evaluate(constant(envs, 1), envs, 1).returns.tolist() == [285]  # Firing on the spot always scores it.
    with pytest.raises(ValueError, match="batch_size"):
        envkit.evaluate(constant(envs), envpool.make("CartPole-v1", env_type="gymnasium", num_envs=3, batch_size=2))


def test_normalisers_in_stable_baselines3_workers_are_frozen():
    from stable_baselines3.common.vec_env import SubprocVecEnv

    envs = SubprocVecEnv([lambda: gymnasium.wrappers.NormalizeObservation(Count())])
    envs.reset()
    before = envs.get_attr("obs_rms")[0].count
    assert envkit.evaluate(constant(envs), envs, 2).returns.tolist() == [3, 3]
    assert envs.get_attr("obs_rms")[0].count == before and envs.get_attr("update_running_mean") == [True]
    envs.close()


def test_stable_baselines3_vec_envs():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    from envkit.adapters import to_sb3

    for inner in (DummyVecEnv([partial(Count, 4)] * 2), to_sb3(counters([4, 4], backend="dummy", monitor=False))):
        envs = VecNormalize(inner)
        envs.ret_rms.var = 9.0
        assert envkit.evaluate(constant(envs), envs, 3, seed=1).returns.tolist() == [4, 4, 4]
        assert envs.training and envs.obs_rms.count < 1 and envs.ret_rms.count < 1


def test_a_users_vec_env_is_not_looked_into_for_having_an_env():
    from stable_baselines3.common.vec_env import DummyVecEnv

    envs = DummyVecEnv([lambda: gymnasium.wrappers.TransformReward(Monitor(Count(4)), lambda reward: reward / 2)])
    envs.env = envs.envs[0]
    assert envkit.evaluate(constant(envs), envs, 2).returns.tolist() == [4, 4]


def test_last_observations_that_are_a_whole_batch_of_tensors():
    torch = pytest.importorskip("torch")

    class Tensors(gymnasium.vector.VectorWrapper):  # As Gymnasium's NumpyToTorch leaves ALE's.
        def step(self, actions):
            *results, infos = self.env.step(actions)
            if "final_obs" in infos:
                infos["final_obs"] = torch.as_tensor(np.stack(infos["final_obs"]))
            return *results, infos

    plain = SyncVectorEnv([partial(Count, 4)] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    expected, found = (envkit.collect(constant(plain), envs, 1, seed=0)[0] for envs in (plain, Tensors(plain)))
    assert np.array_equal(found.observations, expected.observations)


def test_stable_baselines3_atari_gives_whole_games_from_their_start():
    import ale_py
    from stable_baselines3.common.env_util import make_atari_env

    gymnasium.register_envs(ale_py)
    envs = make_atari_env("BreakoutNoFrameskip-v4", seed=0)
    envs.reset()
    while not envs.step(np.zeros(1, int))[2][0]:
        pass
    envkit.evaluate(constant(envs), envs, 1, max_episode_steps=1)
    assert envs.envs[0].unwrapped.ale.lives() == 5
    result = envkit.evaluate(constant(envs, 1), envs, 1)
    assert result.lengths.tolist() == envs.env_method("get_episode_lengths")[0]


def test_progress_shows_on_a_terminal_only(monkeypatch):
    def written(terminal, **options):
        stream = io.StringIO()
        stream.isatty = lambda: terminal
        monkeypatch.setattr("sys.stderr", stream)
        with counters([2], backend="dummy") as envs:
            envkit.evaluate(constant(envs), envs, 3, **options)
        return stream.getvalue()

    assert "0/3" in written(True) and "0/3" in written(False, progress=True)
    assert written(False) == written(True, progress=False) == ""


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"episodes": 0}, ValueError, "episodes"),
        ({"episodes": 2.5}, TypeError, "episodes"),
        ({"episodes": 10**12}, ValueError, "episodes"),
        ({"progress": "no"}, TypeError, "progress"),
        ({"video": True}, ValueError, "video must name a folder"),
        ({"video": ""}, ValueError, "video must name a folder"),
        ({"seed": -1}, ValueError, "seed"),
        ({"max_episode_steps": 0}, ValueError, "max_episode_steps"),
        ({"policy": None}, TypeError, "policy must be a function"),
        ({"policy": lambda obs: 0}, ValueError, "one action for each of the 2 envs"),
        ({"policy": lambda obs: (np.zeros(2, int), None)}, ValueError, r"predict\(obs\)\[0\]"),
        ({"envs": Count()}, TypeError, "make_vec"),
    ],
)
def test_bad_arguments(changes, error, text):
    with counters([2, 2], backend="dummy") as envs:
        with pytest.raises(error, match=text):
            envkit.evaluate(**{"policy": constant(envs), "envs": envs, **changes})
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert envkit.evaluate(lambda obs: [0, 1], envs, np.int64(2), np.int64(0)).mean == 2


class LastGasp(Count):
    """A game whose last life is lost at step 3, and that ends one step later, inside the reset that follows."""

    def __init__(self):
        super().__init__(4)
        self.finished_game = None

    @property
    def current_game(self):
        return 10.0 * self.t, self.t

    def reset(self, *, seed=None, options=None):
        self.finished_game = (40.0, 4) if self.t == 3 else None
        observation, _ = super().reset(seed=seed)
        return observation, {"lives": 2}

    def step(self, action):
        self.finished_game = None
        observation, reward, _, _, _ = super().step(action)
        return observation, reward, self.t == 3, False, {"lives": 1 if self.t == 3 else 2}


@pytest.mark.parametrize("mode", MODES)
def test_a_game_that_ends_inside_a_reset_counts(mode):
    with envkit.make_vec(LastGasp, 2, autoreset=mode, backend="dummy") as envs:
        result = envkit.evaluate(constant(envs), envs, 3, max_episode_steps=20)
    assert (result.returns.tolist(), result.lengths.tolist()) == ([40] * 3, [4] * 3)


ONE_LIFE_LOST = [(1, 0), (1, -1), *[(1, 0)] * 4]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("lives", "frame", "steps"), [([], 2, 2), ([], 5, 5), ([EpisodicLife], 1, 1), ([EpisodicLife], 5, 5)]
)
def test_a_wrapper_that_ends_a_game_with_lives_left_is_not_waited_out(mode, lives, frame, steps):
    wrappers = [*lives, partial(EndsAtFrame, frame=frame)]
    envs = envkit.make_vec(lambda: Arcade(ONE_LIFE_LOST), 2, autoreset=mode, backend="dummy", wrappers=wrappers)
    with envs:
        result = envkit.evaluate(constant(envs), envs, 3, max_episode_steps=50)
    assert result.returns.tolist() == result.lengths.tolist() == [steps] * 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("frames", [3, 4, 5])
def test_a_game_that_ends_inside_a_reset_counts_with_wrappers_put_on_by_hand(mode, frames):
    def build():
        return FireReset(EpisodicLife(Monitor(Arcade([(1, 0), (1, 0), (1, -1), *[(1, 0)] * (frames - 2)]))))

    with envkit.vec.DummyVecEnv([build], autoreset=mode) as envs:
        result = envkit.evaluate(constant(envs), envs, 2, max_episode_steps=50)
    assert result.returns.tolist() == [frames + 1] * 2 and not result.capped.any()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("frame", [1, 5])
def test_an_ending_from_outside_wrappers_put_on_by_hand_is_no_lost_life(mode, frame):
    def build():
        return EndsAtFrame(EpisodicLife(Monitor(Arcade(ONE_LIFE_LOST))), frame)

    with envkit.vec.DummyVecEnv([build], autoreset=mode) as envs, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A wrapper outside the monitor")
        result = envkit.evaluate(constant(envs), envs, 2, max_episode_steps=50)
    hidden = frame == 5 and mode == "same_step"  # The agent's rewards lack that of the step between two lives.
    assert result.returns.tolist() == [frame - hidden] * 2


def test_gymnasiums_episode_statistics_around_the_envs_do_not_turn_lives_into_games():
    with envkit.make_vec(lambda: Arcade(ONE_LIFE_LOST), 2, backend="dummy", wrappers=[EpisodicLife]) as envs:
        counted = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
        assert envkit.evaluate(constant(envs), counted, 3).returns.tolist() == [6, 6, 6]


@pytest.mark.parametrize("mode", MODES)
def test_a_monitor_around_a_normaliser_does_not_give_the_raw_returns(mode):
    with warmed_up(counters([8, 5], backend="dummy", autoreset=mode, monitor=False, normalize=True)) as envs:
        data = envkit.collect(constant(envs), envkit.vec.VecMonitor(envs, None), 3)
    assert data.raw_returns.tolist() == [8, 5, 8]


def test_infos_as_a_list_are_refused():
    envs = gymnasium.wrappers.vector.DictInfoToList(SyncVectorEnv([Count]))
    with pytest.raises(TypeError, match="DictInfoToList"):
        envkit.evaluate(constant(envs), envs)


def test_stable_baselines3s_vec_monitor_never_hides_the_raw_scores_silently():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

    normalised = VecNormalize(DummyVecEnv([partial(Count, 8)]))
    normalised.ret_rms.var = np.array(16.0)
    assert envkit.evaluate(constant(normalised), VecMonitor(normalised), 2).returns.tolist() == [8, 8]
    envs = VecMonitor(DummyVecEnv([lambda: EpisodicLife(Monitor(Arcade(ONE_LIFE_LOST)))]))
    with pytest.warns(UserWarning, match="VecMonitor overwrites"):
        envkit.evaluate(constant(envs), envs, 1)
