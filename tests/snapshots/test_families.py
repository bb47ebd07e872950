import pickle
import runpy
from functools import partial
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import envkit
from envkit.testing import Wander
from tests.snapshots.replaying import assert_replays, play, started

gymnasium.register_envs(ale_py)
TAXI = "Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3"
CLIFF = "CliffWalkingSlippery-v1" if "CliffWalkingSlippery-v1" in gymnasium.registry else "CliffWalking-v0"
PLAIN = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
PLAIN += ["FrozenLake-v1", TAXI, "Blackjack-v1", CLIFF]
MUJOCO = [id for id, spec in gymnasium.registry.items() if "mujoco" in str(spec.entry_point) and id.endswith("-v5")]


@pytest.mark.parametrize("id", PLAIN)
def test_classic_control_and_toy_text(id):
    assert_replays(partial(gymnasium.make, id, max_episode_steps=15))


@pytest.mark.parametrize("id", PLAIN)
def test_rendering_makes_no_difference(id):
    pytest.importorskip("pygame")
    shown, new = (gymnasium.make(id, render_mode="rgb_array") for _ in range(2))
    hidden = gymnasium.make(id)
    frame = started(shown).render()
    envkit.restore(new, envkit.snapshot(shown))
    envkit.restore(hidden, envkit.snapshot(shown))
    np.testing.assert_array_equal(new.render(), frame)
    state = envkit.snapshot(hidden)
    expected = play(shown, 10)
    np.testing.assert_equal(play(hidden, 10), expected)
    envkit.restore(shown, state)
    np.testing.assert_array_equal(shown.render(), frame)


def test_a_class_default_that_was_overridden_later_comes_back():
    env = started(gymnasium.make("Acrobot-v1"))
    state = envkit.snapshot(env)
    env.unwrapped.dt = 5.0
    envkit.restore(env, state)
    assert env.unwrapped.dt == 0.2


@pytest.mark.parametrize("id", MUJOCO)
def test_mujoco(id):
    pytest.importorskip("mujoco")
    assert_replays(partial(gymnasium.make, id, max_episode_steps=12), steps=24)


def test_a_changed_mujoco_model_and_its_contacts_are_restored_in_place():
    pytest.importorskip("mujoco")
    env, new = gymnasium.make("HalfCheetah-v5"), gymnasium.make("HalfCheetah-v5")
    env.unwrapped.model.body_mass[1] *= 3
    env.unwrapped.model.opt.gravity[2] = -30
    env.unwrapped.height_view = env.unwrapped.data.qpos[1:2]
    assert started(env, 9).unwrapped.data.ncon > 0
    data = new.unwrapped.data
    envkit.restore(new, envkit.snapshot(env))
    np.testing.assert_array_equal(data.contact.pos, env.unwrapped.data.contact.pos)
    np.testing.assert_equal(play(new, 10), play(env, 10))
    assert new.unwrapped.height_view[0] == data.qpos[1]


@pytest.mark.parametrize("game", ["asterix", "breakout", "freeway", "seaquest", "space_invaders"])
def test_minatar(game):
    minatar = pytest.importorskip("minatar.gym")
    assert_replays(lambda: wrappers.TimeLimit(minatar.BaseEnv(game), 40), steps=90, before=25)


@pytest.mark.parametrize("id", ["ALE/Breakout-v5", "Pong-v4"])  # Sticky actions; a random frame skip.
def test_atari(id):
    assert_replays(partial(gymnasium.make, id, obs_type="ram", max_episode_steps=30), steps=60, before=20)


@pytest.mark.parametrize("id", ["LunarLander-v3", "BipedalWalker-v3", "CarRacing-v3"])
def test_box2d_is_refused(id):
    pytest.importorskip("Box2D")
    with pytest.raises(envkit.SnapshotError, match="Box2D"):
        envkit.snapshot(gymnasium.make(id))


def test_gymnasiums_wrappers():
    def make():
        env = wrappers.RecordEpisodeStatistics(gymnasium.make("Pendulum-v1", max_episode_steps=15))
        env = wrappers.StickyAction(wrappers.RescaleAction(env, np.float32(0), np.float32(1)), 0.5, 2)
        env = wrappers.TimeAwareObservation(wrappers.DelayObservation(wrappers.NormalizeObservation(env), 2))
        env = wrappers.NormalizeReward(wrappers.TransformReward(env, lambda reward: reward + 1))
        return wrappers.FrameStackObservation(env, 3)

    assert_replays(make)


@pytest.mark.parametrize("first", [0.0, 0.7])
def test_a_mujoco_models_derived_values_are_restored(first):
    mujoco = pytest.importorskip("mujoco")
    env, new = gymnasium.make("Hopper-v5"), gymnasium.make("Hopper-v5")
    for each, compensation in ((env, first), (new, 0.7 - first)):
        each.unwrapped.model.body_gravcomp[:] = compensation
        mujoco.mj_setConst(each.unwrapped.model, each.unwrapped.data)
    env.unwrapped.model.body_mass[1] *= 2  # What follows from this is now out of date, and must stay so.
    env.unwrapped.model.vis.global_.fovy = 20
    envkit.restore(new, envkit.snapshot(started(env)))
    assert pickle.dumps(new.unwrapped.model) == pickle.dumps(env.unwrapped.model)
    np.testing.assert_equal(play(new, 5), play(env, 5))


def test_mujoco_snapshots_are_restored_in_any_order_across_changes_of_the_model():
    pytest.importorskip("mujoco")
    env, saved = started(gymnasium.make("Hopper-v5")), []
    for friction in (1, 1, 0.2, 0.2, 1):
        env.unwrapped.model.geom_friction[:, 0] = friction
        saved.append((envkit.snapshot(env), env.unwrapped.data.contact.dist.copy(), play(env, 9)))
    for index in (4, 4, 0, 1, 3, 2, 2, 4):
        envkit.restore(env, saved[index][0])
        np.testing.assert_equal((env.unwrapped.data.contact.dist.copy(), play(env, 9)), saved[index][1:])


def test_a_restored_mujoco_env_still_binds_the_spec_that_it_was_compiled_from():
    mujoco = pytest.importorskip("mujoco")
    if not hasattr(mujoco.MjData, "bind"):
        pytest.skip("This MuJoCo cannot bind.")
    env = gymnasium.make("Hopper-v5").unwrapped
    spec = mujoco.MjSpec.from_file(env.fullpath)
    env.model = spec.compile()
    env.data = mujoco.MjData(env.model)
    state, height = envkit.snapshot(started(env)), env.data.qpos[1]
    env.model.dof_damping[1] = 9
    play(env, 3)
    envkit.restore(env, state)
    assert env.data.bind(spec.joints[1]).qpos == height and env.model.bind(spec.joints[1]).damping == 0


def test_a_mujoco_model_whose_data_has_another_size_is_refused(tmp_path):
    pytest.importorskip("mujoco")
    text, envs = Path(gymnasium.make("Hopper-v5").unwrapped.fullpath).read_text(), []
    for size in (1, 2):
        (tmp_path / "model.xml").write_text(text.replace("<worldbody>", f'<size nuserdata="{size}"/><worldbody>'))
        envs.append(gymnasium.make("Hopper-v5", xml_file=str(tmp_path / "model.xml")))
    with pytest.raises(envkit.SnapshotError, match="another nuserdata"):
        envkit.restore(envs[0], envkit.snapshot(envs[1]))


def test_a_mujoco_without_mj_copydata_restores(monkeypatch):
    monkeypatch.delattr(pytest.importorskip("mujoco"), "mj_copyData", raising=False)  # As in 3.3 and 3.4.
    assert_replays(partial(gymnasium.make, "Ant-v5", max_episode_steps=12), steps=24)


@pytest.mark.parametrize("room", [1, 3 * 10**5, 2**25], ids=["one copy", "some", "all"])
def test_a_tree_of_mujoco_snapshots_is_restored_in_any_order(room, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.setattr("envkit.snapshots.physics._MOST_BYTES", room)
    env, random = started(gymnasium.make("Hopper-v5")), np.random.default_rng(0)
    nodes = [(envkit.snapshot(env), play(env, 3))]
    for _ in range(40):
        state, expected = nodes[random.integers(len(nodes))]
        envkit.restore(env, state)
        np.testing.assert_equal(play(env, 3), expected)
        nodes.append((envkit.snapshot(env), play(env, 3)))


def test_a_highway_that_has_been_rendered(monkeypatch):
    pytest.importorskip("highway_env")
    monkeypatch.setenv("SDL_VIDEODRIVER", "offscreen")  # Under "dummy" it draws nothing.
    env, new = (gymnasium.make("highway-fast-v0", render_mode="rgb_array") for _ in range(2))
    frame = started(env, 1).render()
    state, expected = envkit.snapshot(env), play(env, 2)
    assert frame.any() and (env.render() != frame).any()
    for target in (new, env):
        envkit.restore(target, state)
        np.testing.assert_array_equal(target.render(), frame)
        np.testing.assert_equal(play(target, 2), expected)


def test_minigrid():
    pytest.importorskip("minigrid")
    assert_replays(partial(gymnasium.make, "MiniGrid-DoorKey-8x8-v0", max_episode_steps=15))


def test_search_beats_random_play():
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "search.py"))["main"]
    (planned,), (random,) = main(episodes=1)
    assert planned > -130 and random == -200


def test_an_env_that_drives_mujoco_itself():
    mujoco = pytest.importorskip("mujoco")

    class Ball(Wander):
        def __init__(self):
            super().__init__()
            body = "<body><joint type='slide'/><geom size='1'/></body>"
            self.model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
            self.data = mujoco.MjData(self.model)
            self.height = self.data.qpos[:1]

        def step(self, action):
            self.model.opt.gravity[2] = action - 9
            mujoco.mj_step(self.data.model, self.data)
            observation, _, *rest = super().step(action)
            return observation, self.height[0], *rest

    assert_replays(Ball)


def test_another_version_of_the_envs_package_warns():
    env = gymnasium.make("CartPole-v1")
    state = envkit.snapshot(env)
    assert state["versions"] == {"gymnasium": gymnasium.__version__}
    with pytest.warns(UserWarning, match="taken under gymnasium 0.1,"):
        envkit.restore(env, state | {"versions": {"gymnasium": "0.1"}})
