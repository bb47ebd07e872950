import os
import subprocess
import sys
from contextlib import closing
from itertools import islice

import av
import numpy as np
import pytest

from envkit.cli import main
from envkit.cli.run import _filmed_play
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv
from envkit.video.file import VideoFile
from envkit.wrappers import TimeLimit


class Lamp(Count):
    """Draws an odd-sized picture in floats, whose red grows with the step and whose blue is its own."""

    render_mode = "rgb_array"

    def __init__(self, blue):
        super().__init__(9)
        self.blue = blue

    def render(self):
        return np.full((323, 325, 3), [self.t / 5, 0, self.blue])


def decode(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
        return frames, (stream.codec_context.name, stream.codec_context.pix_fmt, stream.average_rate)


def film(envs, path, steps, index=0):
    with envs, closing(_filmed_play(envs, index, path)) as infos:
        list(islice(infos, 1 + steps))


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.webm", "vp9")])
def test_the_chosen_env_is_recorded_at_each_step(tmp_path, name, codec):
    film(DummyVecEnv([lambda: Lamp(0), lambda: Lamp(1)]), tmp_path / name, 2, index=1)
    frames, kind = decode(tmp_path / name)
    assert kind == (codec, "yuv420p", 30)
    colours = [frame.mean(axis=(0, 1)) for frame in frames]
    np.testing.assert_allclose(colours, [[0, 0, 255], [51, 0, 255], [102, 0, 255]], atol=6)
    assert os.listdir(tmp_path) == [name]


def test_an_episodes_last_frame_comes_before_the_next_ones_first(tmp_path):
    film(DummyVecEnv([lambda: TimeLimit(Lamp(0), 2)]), tmp_path / "a.mp4", 2)
    assert [round(frame[..., 0].mean() / 51) for frame in decode(tmp_path / "a.mp4")[0]] == [0, 1, 2, 0]


def test_atari_plays_at_real_speed_and_starts_before_it_is_downloaded(tmp_path):
    path = tmp_path / "videos" / "game.mp4"
    assert main(["run", "Breakout", "-n", "1", "--steps", "12", "--video", str(path)]) == 0
    frames, kind = decode(path)
    assert (len(frames), frames[0].shape, kind[2]) == (13, (420, 320, 3), 15)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_frames_stream_to_disk(tmp_path):
    video = VideoFile(tmp_path / "a.mp4", 30)
    for frame in np.random.default_rng(0).integers(0, 256, (60, 80, 80, 3), np.uint8):
        video.add(frame)
    (partial,) = tmp_path.iterdir()
    assert partial.stat().st_size > 100_000
    video.close()
    video.close()
    assert len(decode(tmp_path / "a.mp4")[0]) == 60


def test_an_env_without_pictures_leaves_an_older_video_alone(tmp_path):
    (tmp_path / "a.mp4").write_text("old")
    envs = DummyVecEnv([Count])
    envs.set_attr("render_mode", "rgb_array")
    with pytest.raises(ValueError, match="no picture"):
        film(envs, tmp_path / "a.mp4", 0)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.mp4", "old")]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
def test_running_out_of_room_is_one_line_and_leaves_nothing(tmp_path):
    code = (
        "import resource, sys; from envkit.cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); sys.exit(main())"
    )
    command = [sys.executable, "-B", "-c", code, "run", "Breakout", "-n", "1", "--steps", "40", "--backend", "dummy"]
    result = subprocess.run([*command, "--video", str(tmp_path / "a.mp4")], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "Cannot write the video" in line and "a.mp4" in line
    assert os.listdir(tmp_path) == []
