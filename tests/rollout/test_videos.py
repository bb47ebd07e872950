from functools import partial

import av
import numpy as np
import pytest

import envkit
from envkit.testing.envs import Count
from envkit.wrappers import ActionChunk
from tests.rollout.envs import MODES, Maze, constant, steer

make = partial(envkit.make_vec, Maze, render_mode="rgb_array", backend="dummy")


def steps_shown(path):
    with av.open(str(path)) as file:
        return [round(frame.to_ndarray(format="rgb24").mean() / 25) for frame in file.decode(video=0)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", [0, None])
def test_each_episode_has_its_video_to_the_last_frame(tmp_path, mode, seed):
    with make(2, seed=1, autoreset=mode) as envs:
        result = envkit.evaluate(steer, envs, 4, seed, video=tmp_path / "new", max_episode_steps=5)
    assert sorted((tmp_path / "new").iterdir()) == list(result.videos)
    assert result.videos[3].name == (
        "episode000003.mp4" if seed is None else f"episode000003-seed{result.seeds[3]}.mp4"
    )
    assert [steps_shown(path) for path in result.videos] == [list(range(length + 1)) for length in result.lengths]


def test_only_failures_are_kept_and_no_older_video_is_lost(tmp_path, backend):
    with make(2, backend=backend) as envs:
        first, second = (envkit.evaluate(steer, envs, 5, 0, video=tmp_path, record="failures") for _ in range(2))
    assert 0 < first.success_rate < 1 and [path is None for path in first.videos] == first.successes.tolist()
    kept = [path for path in first.videos + second.videos if path]
    assert sorted(tmp_path.iterdir()) == sorted(kept)


def test_only_episodes_that_may_be_kept_are_rendered(tmp_path):
    with make(3) as envs:
        result = envkit.evaluate(steer, envs, 7, seed=0, video=tmp_path, record=2)
        assert envs.get_attr("renders") == (result.lengths[0] + 1, result.lengths[1] + 1, 0)
    assert [path is not None for path in result.videos] == [True] * 2 + [False] * 5


def test_a_chunk_shows_and_logs_each_inner_step(tmp_path, backend):
    with make(1, log_dir=tmp_path, wrappers=[partial(ActionChunk, k=3)], backend=backend) as envs:
        run = partial(envkit.evaluate, lambda _: np.zeros((1, 3), int), envs, options=[{"length": 7}], video=tmp_path)
        whole, capped = run(), run(max_episode_steps=2)
    assert (whole.lengths.tolist(), steps_shown(whole.videos[0])) == ([7], list(range(8)))
    assert (capped.lengths.tolist(), steps_shown(capped.videos[0])) == ([6], list(range(7)))
    assert envkit.load_results(tmp_path)["l"].tolist() == [7]


@pytest.mark.filterwarnings("ignore:.*restart")
def test_an_episode_that_is_played_again_is_filmed_again(tmp_path):
    class Shaky(Maze):
        def step(self, action):
            if self.t == 2 and (tmp_path / "fuse").exists():
                (tmp_path / "fuse").unlink()
                raise RuntimeError
            return super().step(action)

    (tmp_path / "fuse").touch()
    with envkit.make_vec(Shaky, render_mode="rgb_array", backend="dummy", on_error="restart") as envs:
        result = envkit.evaluate(steer, envs, seeds=[1], options={"length": 4}, video=tmp_path)
    assert list(tmp_path.iterdir()) == list(result.videos) and steps_shown(*result.videos) == [0, 1, 2, 3, 4]


def test_failures_need_an_env_that_reports_success(tmp_path):
    class Silent(Count):
        render_mode, render = "rgb_array", Maze.render
        renders = 0

    with envkit.make_vec(Silent, backend="dummy") as envs:
        with pytest.raises(ValueError, match="is_success"):
            envkit.evaluate(constant(envs), envs, 50, video=tmp_path, record="failures")
        assert envs.get_attr("renders") == (4,) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("video", "record", "text"),
    [
        (None, "failures", "needs a folder"),
        ("a.mp4", 3, "needs a folder"),
        ("a.avi", "all", "must end in"),
        ("folder", "failed", "'all', 'failures'"),
        ("folder", -1, "at least 0"),
    ],
)
def test_bad_arguments(tmp_path, video, record, text):
    with make(1) as envs, pytest.raises(ValueError, match=text):
        envkit.evaluate(steer, envs, video=video and tmp_path / video, record=record)
    assert not list(tmp_path.iterdir())
