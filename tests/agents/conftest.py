import pytest

from envkit.agents import train
from tests.agents.runs import PPO


@pytest.fixture(scope="package")
def whole(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("whole")
    train("ppo", "CartPole-v1", run_dir, 4000, **PPO)
    return run_dir
