"""Each check must catch a wrapper that is broken in its way, and in that way alone."""

import itertools
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.utils import RecordConstructorArgs

from envkit.testing import ContractError, Count, Wander, check_wrapper

_ever = itertools.count()


class Sound(gymnasium.Wrapper, RecordConstructorArgs):
    def __init__(self, env):
        RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, env)
        self.kept = None

    def reset(self, *, seed=None, options=None):
        self.kept = None
        return super().reset(seed=seed, options=options)

    def step(self, action):
        return self.change(action, *super().step(action))

    def change(self, action, observation, reward, terminated, truncated, info):
        return observation, reward, terminated, truncated, info


class LastObservationOutside(Sound):
    def change(self, action, observation, reward, terminated, truncated, info):
        return observation + 5 * (terminated or truncated), reward, terminated, truncated, info


class WrongDtype(Sound):
    def change(self, action, observation, *rest):
        return observation.astype(np.float64), *rest


class NanReward(Sound):
    def change(self, action, observation, reward, *rest):
        return observation, float("nan"), *rest


class ListOfFlags(Sound):
    def change(self, action, observation, reward, terminated, *rest):
        return observation, reward, [terminated] * 2, *rest


class IntegerFlag(Sound):
    def change(self, action, observation, reward, terminated, *rest):
        return observation, reward, int(terminated), *rest


class NoInfo(Sound):
    def change(self, action, *results):
        return *results[:4], None


class OffByOneAction(Sound):
    def step(self, action):
        return super().step(action + 1)


class DropsSeed(Sound):
    def reset(self, *, seed=None, options=None):
        return super().reset(options=options)


class GlobalNoise(Sound):
    def change(self, action, observation, reward, *rest):
        return observation, reward + np.random.random(), *rest


class Clock(Sound):
    def change(self, action, *results):
        return *results[:4], {**results[4], "clock": next(_ever)}


class OneBuffer(Sound):
    def change(self, action, observation, *rest):
        self.kept = observation if self.kept is None else self.kept
        self.kept[...] = observation
        return self.kept, *rest


class OneInfo(Sound):
    def change(self, action, *results):
        self.kept = self.kept or {}
        self.kept.update(results[4])
        return *results[:4], self.kept


class KeepsWhatItReturns(Sound):
    def change(self, action, observation, *rest):
        self.kept = observation.copy() if self.kept is None else (self.kept + observation) / 2
        return self.kept, *rest


class KeepsTheEnvsArray(Sound):
    def change(self, action, observation, *rest):
        before, self.kept = self.kept, observation
        return np.maximum(observation, observation if before is None else before), *rest


class WritesInTheEnvsInfo(Sound):
    def change(self, action, observation, reward, terminated, truncated, info):
        self.kept, total = info, (self.kept or {}).get("total", 0)
        info["total"] = total + reward
        return observation, reward, terminated, truncated, dict(info)


class ClearsOnlyAtTheEnd(Sound):
    steps = 0

    def change(self, action, observation, reward, terminated, truncated, info):
        self.steps = 0 if terminated or truncated else self.steps + 1
        return observation, reward + self.steps, terminated, truncated, info


class RecordsNothing(gymnasium.Wrapper):
    pass


class ForgetsAnArgument(Sound):
    def __init__(self, env, bonus=0):
        super().__init__(env)
        self.bonus = bonus

    def change(self, action, observation, reward, *rest):
        return observation, reward + self.bonus, *rest


class ForgetsItsSpace(Sound):
    def __init__(self, env, bound=1):
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(-bound, bound, (3,))


class NeverEnds(Sound):
    def change(self, action, observation, reward, terminated, truncated, info):
        return observation, reward, False, False, info


@pytest.mark.parametrize(
    ("wrapper", "check", "env"),
    [
        (LastObservationOutside, "space", Wander),
        (WrongDtype, "space", Wander),
        (NanReward, "space", Wander),
        (IntegerFlag, "space", Wander),
        (ListOfFlags, "space", Wander),
        (NoInfo, "space", Wander),
        (OffByOneAction, "actions", Count),
        (OneBuffer, "reuse", Wander),
        (OneInfo, "reuse", Wander),
        (KeepsWhatItReturns, "reuse", Wander),
        (KeepsTheEnvsArray, "buffers", Wander),
        (WritesInTheEnvsInfo, "buffers", Wander),
        (ClearsOnlyAtTheEnd, "reset", Count),
        (RecordsNothing, "spec", Wander),
        (partial(ForgetsAnArgument, bonus=1), "spec", Wander),
        (partial(ForgetsItsSpace, bound=2), "spec", Wander),
        (NeverEnds, "episodes", Wander),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Casting input")
def test_a_broken_wrapper_fails_its_check_and_no_other(wrapper, check, env):
    with pytest.raises(ContractError, match=f"The '{check}' check failed") as caught:
        check_wrapper(wrapper, env, examples=5, max_steps=10)
    assert caught.value.check == check
    check_wrapper(wrapper, env, examples=2, max_steps=10, skip=[check])


@pytest.mark.parametrize("wrapper", [DropsSeed, GlobalNoise, Clock])
def test_a_wrapper_that_does_not_reproduce(wrapper):
    with pytest.raises(ContractError, match="The 'seed' check failed"):
        check_wrapper(wrapper)


def test_ignored_info_keys_may_differ():
    check_wrapper(Clock, ignore_info=["clock"], examples=2)
    check_wrapper(gymnasium.wrappers.RecordEpisodeStatistics, examples=2)


@pytest.mark.parametrize(
    "env", [Wander, partial(Count, reuse=True), "CartPole-v1", gymnasium.spec("FrozenLake-v1"), "Blackjack-v1"]
)
def test_a_sound_wrapper_passes(env):
    check_wrapper(Sound, env, examples=2)


def test_the_report_names_the_place_and_the_simplest_run():
    with pytest.raises(ContractError) as caught:
        check_wrapper(partial(ForgetsAnArgument, bonus=1), Count)
    assert "At call 1, reward is 2.0 in one and 1.0 in the other" in str(caught.value)
    assert "seed=0 and cut=1, and repeated the actions [0]" in str(caught.value)


def test_the_report_names_one_entry_of_a_large_array():
    class OnePixel(Sound):
        def change(self, action, observation, *rest):
            observation[3, 4] = np.random.random()
            return observation, *rest

    with pytest.raises(ContractError, match=r"At call 1, observation\[3, 4\] is 0\.\d+ in one"):
        check_wrapper(OnePixel, partial(Wander, gymnasium.spaces.Box(0, 1, (9, 9))))


def test_a_wrappers_own_error_comes_through_and_every_env_is_closed():
    built = []

    class Closing(Count):
        def close(self):
            built.remove(self)

    class Raises(Sound):
        def change(self, *results):
            raise KeyError("mine")

    def make():
        built.append(Closing())
        return built[-1]

    with pytest.raises(KeyError, match="mine"):
        check_wrapper(Raises, make)
    assert built == []


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"wrapper": Sound(Count())}, TypeError, "wrapper class"),
        ({"wrapper": lambda env: None}, TypeError, "must return a gymnasium.Env"),
        ({"env": Count()}, TypeError, "build many envs"),
        ({"env": dict}, TypeError, "must build a gymnasium.Env"),
        ({"skip": ["sed"]}, ValueError, "'seed'"),
        ({"examples": 0}, ValueError, "examples=0"),
    ],
)
def test_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        check_wrapper(**{"wrapper": Sound, **arguments})


def test_scripted_envs_need_no_hypothesis_and_checks_say_how_to_get_it():
    code = (
        "import sys; sys.modules['hypothesis'] = None\n"
        "from envkit.testing import Wander, check_wrapper\n"
        "print(Wander().reset()[1]); check_wrapper(lambda env: env)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "{'t': 0}"
    assert 'pip install ".[testing]"' in result.stderr
