import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import envkit
from envkit.vec import DummyVecEnv, VecToTorch, VecVideo
from envkit.wrappers import EpisodicLife, FireReset, Monitor
from tests.cli.test_video import decode
from tests.rollout.envs import Fragile, Ladder, constant
from tests.vec.wrappers.insides import DISABLED, INSIDES, MODES, NEXT, SAME, play, step
from tests.wrappers.arcade import Arcade


class Painted(Ladder):
    """Draws its episode in red and its step in green. Even episodes have `length` steps, and odd ones one more."""

    render_mode, renders = "rgb_array", 0

    def render(self):
        self.renders += 1
        return np.full((320, 320, 3), [40 * self.episode, 40 * self.t, 0], np.uint8)


def shown(path):
    """The (episode, step) in each frame."""
    return [tuple(np.round(frame.mean(axis=(0, 1))[:2] / 40).astype(int).tolist()) for frame in decode(path)[0]]


def frames(episode, steps):
    return [(episode, t) for t in range(steps + 1)]


@pytest.mark.parametrize(
    ("inside", "mode"),
    [*(("dummy", mode) for mode in MODES), ("subproc", SAME), ("sync", NEXT), ("sync", SAME), ("async", DISABLED)],
)
def test_every_other_episode_of_one_env_and_nothing_else_is_rendered(tmp_path, inside, mode):
    with VecVideo(INSIDES[inside]([Painted, partial(Painted, 2)], autoreset_mode=mode), tmp_path, 1, 2) as envs:
        play(envs, 9 + 3 * (mode is NEXT))
        assert envs.get_attr("renders") == (0, 2 * len(frames(0, 2)))
    assert sorted(os.listdir(tmp_path)) == ["env1-episode000000.mp4", "env1-episode000002.mp4"]
    assert [shown(path) for path in sorted(tmp_path.iterdir())] == [frames(0, 2), frames(2, 2)]


def test_an_unfinished_episode_is_kept_and_no_file_is_overwritten(tmp_path):
    for steps in (2, 1, 0):
        with VecVideo(DummyVecEnv([Painted]), tmp_path) as envs:
            envs.reset()
            play(envs, steps)
    found = {path.name: shown(path) for path in tmp_path.iterdir()}
    assert found == {"env0-episode000000.mp4": frames(1, 2), "env0-episode000000-2.mp4": frames(1, 1)}


def test_the_count_goes_on_from_a_snapshot(tmp_path):
    with (
        VecVideo(DummyVecEnv([Painted]), tmp_path / "a") as old,
        VecVideo(DummyVecEnv([Painted]), tmp_path / "b") as new,
    ):
        play(old, 4)
        envkit.restore(new, envkit.snapshot(old))
        for _ in range(6):
            step(new)
    assert {path.name: shown(path) for path in (tmp_path / "b").iterdir()} == {"env0-episode000002.mp4": frames(2, 3)}


class PaintedArcade(Arcade):
    render_mode = "rgb_array"

    def render(self):
        return np.full((320, 320, 3), [40 * len(self.games), 20 * len(self.games[-1]), 0], np.uint8)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rest", [2, 5], ids=["ends in a reset", "ends in a step"])
def test_where_lives_are_episodes_a_video_is_a_whole_game(tmp_path, mode, rest):
    def make():
        return FireReset(EpisodicLife(Monitor(PaintedArcade([(1, 0), (1, 0), (1, -1), *[(1, 0)] * rest]))))

    with VecVideo(DummyVecEnv([make], autoreset_mode=mode), tmp_path) as envs:
        play(envs, 10)
    games = [{game for game, _ in shown(path)} for path in sorted(tmp_path.iterdir())]
    assert games[:2] == [{1}, {2}]


@pytest.mark.parametrize(("seeds", "videos"), [([None, 3], 1), ([3, None], 2)])
def test_only_the_envs_own_seed_starts_a_new_game(tmp_path, seeds, videos):
    def make():
        return EpisodicLife(Monitor(PaintedArcade([(1, -1), *[(1, 0)] * 5])))

    with VecVideo(DummyVecEnv([make] * 2, autoreset_mode=DISABLED), tmp_path) as envs:
        envs.reset()
        assert envs.step([0, 0])[2].all()
        envs.reset(seed=seeds)
        envs.step([0, 0])
    assert len(os.listdir(tmp_path)) == videos


@pytest.mark.parametrize("mode", MODES)
def test_evaluate_writes_the_first_episode(tmp_path, mode):
    with VecToTorch(DummyVecEnv([Painted, partial(Painted, 5)], autoreset_mode=mode)) as envs:
        envkit.evaluate(constant(envs), envs, 4, video=tmp_path / "first.webm")
        assert envs.get_attr("renders") == (len(frames(0, 3)), 0)
    assert shown(tmp_path / "first.webm") == frames(0, 3)


def test_evaluate_records_a_capped_episode_of_stable_baselines3s_envs(tmp_path):
    from stable_baselines3.common.vec_env import DummyVecEnv

    envs = DummyVecEnv([Painted])
    envkit.evaluate(constant(envs), envs, 2, max_episode_steps=2, video=tmp_path / "first.mp4")
    assert shown(tmp_path / "first.mp4") == frames(0, 2)


@pytest.mark.filterwarnings("ignore:.*[rR]estart")
@pytest.mark.parametrize("mode", MODES)
def test_evaluate_records_the_episode_that_counts_after_a_restart(tmp_path, mode):
    class PaintedFragile(Fragile):
        render_mode = "rgb_array"

        def render(self):
            return np.full((320, 320, 3), [0, 40 * self.t, 0], np.uint8)

    (fuse := tmp_path / "fuse").touch()
    with DummyVecEnv([partial(PaintedFragile, fuse)], on_error="restart", autoreset_mode=mode) as envs:
        envkit.evaluate(constant(envs), envs, 1, video=tmp_path / "first.mp4")
    assert shown(tmp_path / "first.mp4") == frames(0, 4)


def test_recording_leaves_the_env_and_the_process_as_they_were(tmp_path, monkeypatch):
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        monkeypatch.delenv(name)
    before = dict(os.environ)
    with VecVideo(DummyVecEnv([Painted]), tmp_path) as envs:
        play(envs, 1)
        with pytest.raises(ValueError, match="shape"):
            envs.step([0, 0])
        envkit.snapshot(envs)
        assert "step" not in vars(envs.envs[0]) and dict(os.environ) == before


def test_a_step_that_fails_leaves_no_env_rendering(tmp_path):
    with DummyVecEnv([Painted]) as envs:
        with pytest.raises(ValueError, match="shape"):
            envkit.evaluate(lambda observations: np.zeros((1, 5), int), envs, 1, video=tmp_path)
        play(envs, 3)
        assert envs.get_attr("renders") == (1,)


def test_a_batch_of_one_frame_is_recorded_and_another_shape_is_named(tmp_path):
    class Batched(Painted):
        size = 1

        def render(self):
            return np.stack([super().render()] * self.size)

    with VecVideo(DummyVecEnv([Batched]), tmp_path) as envs:
        play(envs, 3)
        envs.set_attr("size", 2)
        with pytest.raises(ValueError, match=r"shape \(2, 320, 320, 3\)"):
            step(envs)
    assert shown(tmp_path / "env0-episode000000.mp4") == frames(0, 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_exits_and_leaves_the_video_to_its_parent(tmp_path):
    script = f"""
import os, sys
import numpy as np
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, VecVideo

class Drawn(Count):
    render_mode = "rgb_array"
    def render(self):
        return np.full((320, 320, 3), [0, 40 * self.t, 0], np.uint8)

envs = VecVideo(DummyVecEnv([lambda: Drawn(4)]), {str(tmp_path)!r})
envs.reset()
for t in range(4):
    if (child := os.fork()) == 0:
        if t % 2:
            envs.close()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    envs.step([0])
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
    assert [shown(path) for path in tmp_path.iterdir()] == [frames(0, 4)]


def test_what_cannot_be_recorded_is_refused_and_leaves_no_file(tmp_path):
    import gymnasium

    with pytest.raises(ValueError, match="render_mode='rgb_array'"):
        VecVideo(DummyVecEnv([Ladder]), tmp_path / "videos")
    with pytest.raises(NotImplementedError, match="cannot be reached"):
        VecVideo(gymnasium.make_vec("CartPole-v1", 2, render_mode="rgb_array"), tmp_path / "videos")
    envs = DummyVecEnv([Painted], autoreset_mode=AutoresetMode.SAME_STEP)
    for options in ({"index": 1}, {"every": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            VecVideo(envs, tmp_path / "videos", **options)
    with pytest.raises(ValueError, match=r"\.mp4"):
        envkit.evaluate(constant(envs), envs, video=tmp_path / "first.gif")
    with pytest.raises(ZeroDivisionError):
        envkit.evaluate(lambda observations: 1 / 0, envs, video=tmp_path / "first.mp4")
    assert os.listdir(tmp_path) == []
