"""Envs and arguments as they come from other libraries and from config files."""

import sys

import gymnasium
import numpy as np
import pytest

import envkit
from envkit.testing import Count, check_snapshot
from envkit.vec import VecFrameStack

TASKS = ["minigrid:MiniGrid-Empty-5x5-v0", "minigrid:MiniGrid-GoToDoor-5x5-v0"]


def test_minigrid_tasks_share_a_batch_and_their_missions_pass_through_frame_stacks(backend):
    pytest.importorskip("minigrid")
    options = {"backend": backend, "workers": 2, "max_episode_steps": 2}
    inner = envkit.make_vec(TASKS, 2, 0, wrappers=["FrameStack"], **options)
    outer = VecFrameStack(envkit.make_vec(TASKS, 2, 0, **options), 4)
    with inner, outer:
        np.testing.assert_equal(inner.reset()[0], outer.reset()[0])
        for _ in range(4):
            (ours, *_, infos), (theirs, *_, their_infos) = inner.step([1, 1]), outer.step([1, 1])
            np.testing.assert_equal(ours, theirs)
            np.testing.assert_equal(list(infos.get("final_obs", ())), list(their_infos.get("final_obs", ())))
    assert ours["image"].shape == (2, 4, 7, 7, 3)
    assert ours["mission"][0] == "get to the green goal square" and ours["mission"][1].startswith("go to the")


def test_a_stack_with_text_is_in_a_snapshot():
    pytest.importorskip("minigrid")
    check_snapshot(lambda: envkit.make_env(TASKS[1], wrappers=["FrameStack"], max_episode_steps=4), 8)


class Configured(Count):
    def __init__(self, length, paths):
        super().__init__(length)
        self.folder = paths.output


def test_a_hydra_config_as_arguments(backend, monkeypatch):
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    omegaconf.register_new_resolver("only_in_caller", lambda key: f"/{key}", replace=True)
    config = omegaconf.create(
        {
            "steps": 4,
            "env": {"length": "${steps}", "paths": {"output": "${only_in_caller:out}"}},
            "wrappers": [{"ScaleReward": {"scale": "${steps}"}}],
        }
    )
    with envkit.make_vec(Configured, 2, backend=backend, env_kwargs=config.env, wrappers=config.wrappers) as envs:
        envs.reset()
        assert envs.get_attr("folder") == ("/out", "/out") and envs.get_attr("length") == (4, 4)
        assert envs.step([0, 0])[1].tolist() == [4, 4]


def test_a_log_folder_may_begin_with_a_tilde(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    envkit.make_vec(Count, log_dir="~/runs").close()
    assert (tmp_path / "home/runs/0.monitor.csv").exists() and not (tmp_path / "~").exists()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Earlier Pythons evaluate annotations at once.")
def test_annotations_that_only_type_checkers_can_resolve(backend):
    class Typed(Count):
        maze: Absent  # noqa: F821

        def __init__(self, size: Absent = 3) -> None:  # noqa: F821
            super().__init__(size)

        def reset(self, *, seed=None, options: Absent = None) -> Absent:  # noqa: F821
            return super().reset(seed=seed)

        def render(self) -> Absent: ...  # noqa: F821

    for id in (Typed, gymnasium.envs.registration.EnvSpec("Typed-v0", Typed)):
        with envkit.make_vec(id, 2, 0, backend=backend, workers=2, debug=True) as envs:
            envs.reset()
            envkit.restore(envs, envkit.snapshot(envs))
            assert envs.backend == backend and envs.step([0, 0])[1].tolist() == [1, 1]
