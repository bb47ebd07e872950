import random
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import envkit
from envkit.testing import Count, Wander
from envkit.wrappers import DelayedReward, FrameStack, Monitor, Normalize, RandomStart, SnapshotStart, TimeLimit
from tests.wrappers.playing import Listen, episode, seeds


def first_observations(env, seed, count=40):
    return [env.reset(seed=None if index else seed)[0].item() for index in range(count)]


def start_after(env, steps, seed=0, action=0):
    observation = episode(env, seed, action, steps).observations[-1]
    return envkit.snapshot(env), observation


def test_random_starts_cover_zero_to_the_most_steps():
    assert set(first_observations(RandomStart(Count(99), 3), seed=0)) == {0, 1, 2, 3}


@given(seeds)
def test_random_starts_follow_the_seed(seed):
    env = RandomStart(Count(99))
    first = first_observations(env, seed, 8)
    assert first == first_observations(env, seed, 8) != first_observations(env, seed + 1, 8)


@given(st.integers(1, 5), st.booleans(), seeds)
def test_a_random_start_is_always_a_live_episode(length, truncate, seed):
    env = RandomStart(Count(length, truncate), 30)
    for start in (seed, None, None):
        observation, info = env.reset(seed=start)
        assert observation.item() == info["t"] == env.unwrapped.t < length


def test_random_starts_use_every_action_and_disturb_no_other_stream():
    inner, plain = Listen(Count(99)), Count(99)
    env = RandomStart(inner)
    for one in (env, plain):
        one.action_space.seed(1)
        first_observations(one, seed=0, count=3)
    assert set(inner.heard) == {0, 1}
    assert env.np_random.random() == plain.np_random.random()
    assert env.action_space.np_random.random() == plain.action_space.np_random.random()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MinAtar/Freeway-v1"])
def test_random_starts_follow_the_factorys_seed(env_id):
    def starts(rank, by_hand=False):
        env = envkit.make_env(env_id, seed=3, rank=rank, wrappers=[] if by_hand else [RandomStart])
        env = RandomStart(env) if by_hand else env
        return [(env.reset()[0].tolist(), env.get_wrapper_attr("episode_length")) for _ in range(5)]

    assert starts(0) == starts(0, by_hand=True) != starts(1)


def test_only_a_new_game_gets_random_steps():
    env = envkit.make_env("Breakout", seed=0, wrappers=[RandomStart])
    episode(env)
    before = env.get_wrapper_attr("episode_length")
    assert env.reset()[1]["lives"] > 0
    assert env.get_wrapper_attr("episode_length") == before


@settings(max_examples=10)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=3), st.integers(1, 12), seeds)
def test_an_episode_from_a_snapshot_is_timed_and_scored_from_its_start(steps, limit, seed):
    def make():
        return Monitor(TimeLimit(Count(12), limit + 5))

    env = SnapshotStart(make(), [start_after(make(), count) for count in steps])
    for start in (seed, None):
        played = episode(env, start)
        first = steps[played.infos[0]["start"]]
        length = min(12 - first, limit + 5)
        assert [observation.item() for observation in played.observations] == list(range(first, first + length + 1))
        assert played.infos[-1]["episode"]["r"] == played.infos[-1]["episode"]["l"] == length


def test_gymnasiums_limit_and_statistics_start_afresh_too():
    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("Pendulum-v1", max_episode_steps=9))

    still = np.zeros(1, np.float32)
    env = SnapshotStart(make(), [start_after(make(), 8, action=still)])
    returns = [sum(episode(env, action=still).rewards) for _ in range(3)]
    assert list(env.get_wrapper_attr("length_queue")) == [9, 9, 9]
    assert list(env.get_wrapper_attr("return_queue")) == pytest.approx(returns)


def test_snapshot_starts_are_drawn_with_the_probability_and_follow_the_seed():
    starts = [start_after(Count(9), steps) for steps in (3, 5)]
    env = SnapshotStart(Count(9), starts, probability=0.75)
    seen = first_observations(env, 0, 600)
    assert [seen.count(value) for value in (0, 3, 5)] == pytest.approx([150, 225, 225], abs=45)
    assert seen[:20] == first_observations(env, 0, 20) != first_observations(env, 1, 20)
    assert SnapshotStart(Count(9), starts, probability=0).reset()[1] == {"t": 0}


@pytest.mark.parametrize("backend", ["dummy", "subproc"])
def test_starts_pass_between_the_factories(backend):
    state, observation = start_after(envkit.make_env("MountainCar-v0"), 30)
    wrappers = [partial(SnapshotStart, starts=[(state, observation)])]
    assert_array_equal(envkit.make_env("MountainCar-v0", wrappers=wrappers).reset()[0], observation)
    with envkit.make_vec("MountainCar-v0", backend=backend, wrappers=wrappers) as envs:
        assert_array_equal(envs.reset()[0][0], observation)
        from_a_slot = envs.apply(lambda env: envkit.snapshot(env.env.env))[0]
    env = SnapshotStart(envkit.make_env("MountainCar-v0"), [(from_a_slot, observation)])
    env.reset()
    assert_array_equal(np.float32(env.unwrapped.state), observation)


def test_frames_before_a_start_are_kept():
    env = SnapshotStart(FrameStack(Count(9), 3), [start_after(FrameStack(Count(9), 3), 4)])
    assert [stack.ravel().tolist() for stack in episode(env, steps=1).observations] == [[2, 3, 4], [3, 4, 5]]


@pytest.mark.parametrize("make", [lambda: Wander(length=99), lambda: envkit.make_env("MinAtar/Asterix-v1")])
def test_one_start_has_many_futures_and_the_seed_fixes_them(make):
    env = SnapshotStart(make(), [start_after(make(), 2)])

    def futures(seed):
        return [np.array(episode(env, start, steps=40).observations).tobytes() for start in (seed, None, None)]

    first = futures(0)
    assert first == futures(0)
    assert len({*first, *futures(1)}) == 6


def _torch_draws(seed):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(seed)
    return lambda: torch.rand((), generator=generator).item()


def _seeded_env(seed):
    (env := Count()).reset(seed=seed)
    return env


# How to hold a generator with this seed, and how to draw from what is held.
PLACES = {
    "list": (lambda seed: [0, np.random.default_rng(seed)], lambda held: held[1].random()),
    "dict": (lambda seed: {"wind": (random.Random(seed),)}, lambda held: held["wind"][0].gauss(0, 1)),
    "object": (lambda seed: [SimpleNamespace(rng=np.random.RandomState(seed))], lambda held: held[0].rng.randn()),
    "method": (lambda seed: np.random.default_rng(seed).random, lambda held: held()),
    "closure": (_torch_draws, lambda held: held()),
    "env": (lambda seed: [_seeded_env(seed)], lambda held: held[0].np_random.random()),
}


class Holder(Count):
    """Pays what it draws. With `late`, the generator is made in the episode's first step."""

    def __init__(self, place, late=False):
        super().__init__(99)
        self.place, self.late, self.held = place, late, None

    def reset(self, *, seed=None, options=None):
        if seed is not None or self.late:
            self.held = None if self.late else PLACES[self.place][0](seed)
        return super().reset(seed=seed)

    def step(self, action):
        self.held = self.held or PLACES[self.place][0](7)
        observation, _, *rest = super().step(action)
        return observation, PLACES[self.place][1](self.held), *rest


class HookedHolder(Holder):
    def envkit_snapshot(self):
        return self.t, self.held[1].bit_generator.state

    def envkit_restore(self, state):
        self.t, self.held[1].bit_generator.state = state


@pytest.mark.parametrize(("kind", "place"), [*((Holder, place) for place in PLACES), (HookedHolder, "list")])
def test_a_generator_goes_on_through_a_start_wherever_it_is_held(kind, place):
    env = SnapshotStart(kind(place), [start_after(kind(place), 2)])
    paid = [reward for seed in (5, None, None) for reward in episode(env, seed, steps=3).rewards]
    assert paid == episode(kind(place), 5, steps=9).rewards


def test_a_generator_that_only_the_start_has_gets_a_new_stream_from_the_seed():
    env = SnapshotStart(Holder("list", late=True), [start_after(Holder("list", late=True), 2)])
    first, again = ([episode(env, seed, steps=1).rewards[0] for seed in (5, None, None)] for _ in range(2))
    assert first == again and len(set(first)) == 3


def test_generators_go_on_in_an_env_that_holds_very_many_objects():
    def make():
        env = Wander(length=99)
        vars(env).update({f"cells_{level}": [(cell,) for cell in range(4000)] for level in range(6)})
        return env

    env = SnapshotStart(make(), [start_after(make(), 0)])
    drawn = set()
    for seed in (5, None, None):
        env.reset(seed=seed)
        drawn.add(env.np_random.random())
    assert len(drawn) == 3


def test_sampled_actions_do_not_go_back_with_a_start():
    space = spaces.Dict(push=spaces.Box(0, 1))
    env = SnapshotStart(Wander(action_space=space), [start_after(Wander(action_space=space), 0)])
    samples = set()
    for _ in range(3):
        env.reset()
        samples.add(env.action_space.sample()["push"].item())
    assert len(samples) == 3


def test_an_atari_game_from_a_snapshot_keeps_its_lives_and_logs_only_its_own_points():
    def make():
        return envkit.make_env("SpaceInvaders", seed=0)

    source = make()
    start = start_after(source, 120, action=1)
    assert source.get_wrapper_attr("episode_return") > 0
    env = SnapshotStart(make(), [start])
    lives = [episode(env, action=0)]
    while "episode" not in lives[-1].infos[-1]:
        lives.append(episode(env, action=0))
    assert_array_equal(lives[0].observations[0], start[1])
    assert [life.infos[0].get("start") for life in lives] == [0, None, None]
    game = lives[-1].infos[-1]["episode"]
    assert game["l"] == sum(len(life.rewards) for life in lives)
    assert game["r"] < source.get_wrapper_attr("episode_return")


def test_refusals():
    start = start_after(Count(9), 2)
    for starts in ([], None, [start[0]], start[0]):
        with pytest.raises(ValueError, match="pairs"):
            SnapshotStart(Count(9), starts)
    with pytest.raises(envkit.SnapshotError, match="does not fit"):
        SnapshotStart(Monitor(Count(9)), [start])
    with pytest.raises(ValueError, match=r"starts\[0\]"):
        SnapshotStart(Count(9), [(start[0], np.zeros(2))])
    with pytest.raises(ValueError, match="probability"):
        SnapshotStart(Count(9), [start], 1.5)
    for inside in (Normalize(Count(9)), gymnasium.wrappers.NormalizeReward(Count(9)), DelayedReward(Count(9), 2)):
        with pytest.raises(ValueError, match=f"{type(inside).__name__}.*wrap it around"):
            SnapshotStart(inside, [start])
    with pytest.raises(ValueError, match="max_steps=0"):
        RandomStart(Count(), 0)
