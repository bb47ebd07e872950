import re

import numpy as np
import pytest

from benchmarks.contenders import first_ready
from envkit.bench import contenders
from envkit.bench.race import Contender, Result, race
from envkit.cli import main
from envkit.make import make_pool, make_vec
from envkit.testing.envs import Count


def test_contenders_get_the_same_actions_in_rotating_order():
    log = []
    field = {name: Contender(lambda actions, name=name: log.append((name, list(actions))), None) for name in "ab"}
    result = race(field, iter(range(10**9)).__next__, n=1, rounds=4, turn_seconds=1e-9)
    assert [actions for name, actions in log if name == "a"] == [actions for name, actions in log if name == "b"]
    assert "".join(name for name, _ in log[-8:]) == "abbaabba"
    assert len(result.speeds["a"]) == 4


def test_the_figure_is_the_median_of_ratios_not_the_ratio_of_medians():
    result = Result({"a": np.array([1.0, 10, 6]), "b": np.array([0.5, 5, 60]), "c": np.array([1.0, 10, 6])})
    assert result.ratio("a", "b")[1] == 2
    assert result.hardest("a", ["b", "c"]) == "c"


def test_a_pools_turn_takes_as_many_steps_as_lock_step():
    with make_pool(Count, 4, 2, backend="dummy", env_kwargs={"length": 99}) as pool:
        first_ready(pool, 4, 2).play(np.zeros((5, 4), int))
        assert sum(pool.get_attr("t")) == 20


def test_the_gymnasium_peer_does_the_same_work():
    theirs = contenders.gymnasium_envs("Pong", 1, asynchronous=False)
    with make_vec("Pong", atari="gymnasium") as ours:
        np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
        for _ in range(30):
            np.testing.assert_array_equal(ours.step([2])[0], theirs.step([2])[0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_command_prints_a_row_for_each_contender(capsys):
    assert main(["bench", "CartPole-v1", "-n", "2", "--rounds", "2", "--turn-seconds", "0.001"]) == 0
    printed = capsys.readouterr().out
    for name in ("envkit subproc", "envkit dummy", "Gymnasium SyncVectorEnv", "Gymnasium AsyncVectorEnv"):
        assert re.search(rf"{name} +[\d,]+ +\d+\.\d\dx", printed)


def test_a_mistake_is_one_line(capsys):
    assert main(["bench", "CartPol-v1"]) == 1
    assert re.fullmatch("envkit: There is no env.*CartPole-v1.*\n", capsys.readouterr().err)
