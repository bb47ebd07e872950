"""Vector wrappers, `evaluate` and `collect` on envs with several agents."""

from typing import ClassVar

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import envkit
from envkit.vec import VecMonitor, VecNormalize, VecToTorch, VecVideo
from tests.cli.test_video import decode
from tests.rollout.envs import constant
from tests.vec.wrappers.insides import MODES, NEXT, SAME, play, step

STEPS = {"stays": (1, 2, 3, 4), "leaves": (1, 2), "joins": (4,)}  # In which each agent acts.


class Shifts(ParallelEnv):
    """Four steps. An agent sees 10 plus the step's number, and is paid that number when it acts."""

    metadata: ClassVar = {"name": "shifts"}
    possible_agents: ClassVar = list(STEPS)
    render_mode, renders = "rgb_array", 0

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["stays", "leaves"]
        return dict.fromkeys(self.agents, np.float32([10])), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        self.agents = [agent for agent in STEPS if self.t + 1 in STEPS[agent]]
        seen = {*actions, *self.agents}
        return (
            dict.fromkeys(seen, np.float32([10 + self.t])),
            {agent: self.t * (agent in actions) for agent in seen},
            {agent: agent not in self.agents for agent in seen},
            dict.fromkeys(seen, False),
            {agent: {} for agent in seen},
        )

    def render(self):
        self.renders += 1
        return np.zeros((32, 32, 3), np.uint8)


def shifts(mode, n=2, **options):
    return envkit.make_vec(Shifts, n, autoreset=mode, **{"backend": "dummy", **options})


@pytest.mark.parametrize("mode", MODES)
def test_absent_agents_stay_out_of_the_statistics_and_show_zeros(mode):
    with VecNormalize(shifts(mode, 1), gamma=0) as envs:
        first, *steps = play(envs, 4)[:5]
        statistics = envs.statistics
    seen = [9 + t for times in STEPS.values() for t in times] + [10, 10] * (mode is not NEXT)
    paid = [t for times in STEPS.values() for t in times]
    for name, samples in [("observation", seen), ("return", paid)]:
        assert statistics[f"{name}.count"] == pytest.approx(len(samples), abs=0.001)
        assert statistics[f"{name}.mean"] == pytest.approx(np.mean(samples), abs=0.001)
    last = np.array(steps[3][4]) if mode is SAME else steps[3][0]
    shown = [(batch[:, 0] != 0).tolist() for batch in (first, steps[0][0], steps[1][0], steps[2][0], last)]
    assert shown == [[1, 1, 0], [1, 1, 0], [1, 0, 0], [1, 0, 1], [1, 0, 1]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("monitor", [True, False])
def test_each_agents_episode_is_logged_with_the_steps_in_which_it_acted(tmp_path, mode, monitor):
    with VecMonitor(shifts(mode, monitor=monitor), tmp_path) as envs:
        play(envs, 9)
    rows = envkit.load_results(tmp_path)[["agent", "r", "l"]].values.tolist()
    assert sorted(rows) == sorted([[agent, sum(times), len(times)] for agent, times in STEPS.items()] * 4)


def test_who_is_present_is_in_a_snapshot():
    old, new = (VecMonitor(shifts(SAME, 1, monitor=False)) for _ in range(2))
    play(old, 2)
    envkit.restore(new, envkit.snapshot(old))
    step(new)
    assert envkit.finished_episodes(step(new)[4]) == [(0, 10, 4), (1, 3, 2), (2, 4, 1)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("monitor", [True, False])
def test_evaluate_and_collect_count_each_agents_own_steps(mode, monitor):
    with VecToTorch(shifts(mode, monitor=monitor, normalize={"obs": False})) as envs:
        result = envkit.evaluate(constant(envs), envs, 8)
        capped = envkit.evaluate(constant(envs), envs, 3, max_episode_steps=3)
        data = envkit.collect(constant(envs), envs, 3)
    assert (result.returns.tolist(), result.lengths.tolist()) == (([10, 3, 4] * 3)[:8], ([4, 2, 1] * 3)[:8])
    assert (capped.returns.tolist(), capped.lengths.tolist()) == ([6, 3, 0], [3, 2, 0])
    assert [each.observations[:, 0].tolist() for each in data] == [[10, 11, 12, 13, 14], [10, 11, 0], [13, 14]]


def test_a_videos_index_counts_envs(tmp_path):
    with VecVideo(shifts(NEXT, backend="subproc", workers=1), tmp_path, index=1) as envs:
        play(envs, 4)
        assert envs.get_attr("renders") == (0, 5)
        assert (envs.agents, len(envs.env_ids)) == (tuple(STEPS) * 2, 6)
        with pytest.raises(ValueError, match="index"):
            VecVideo(envs, tmp_path, index=2)
    assert len(decode(tmp_path / "env1-episode000000.mp4")[0]) == 5
