import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "recurrent_ppo.py"


@pytest.mark.slow
def test_the_recurrent_example_climbs_its_curriculum_and_succeeds_by_memory(capsys):
    example = runpy.run_path(str(EXAMPLE))
    with torch.random.fork_rng(devices=[]):
        agent = example["main"](steps=40_000)
    assert "the corridor grows to 10" in capsys.readouterr().out

    def success_rate():
        with example["make_envs"](20, seed=7) as envs:
            return example["success_rate"](agent, envs)

    assert success_rate() > 0.95
    remember = agent.remember
    agent.remember = lambda inputs, memory, episode_start: remember(inputs, 0 * memory, episode_start)
    assert success_rate() < 0.6
