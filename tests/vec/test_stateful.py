"""Random sequences of calls, against a model that is a list of plain envs."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import envkit
from tests.vec.conftest import with_threads
from tests.vec.envs import Walk

N = 3
MASKS = st.lists(st.booleans(), min_size=N, max_size=N).map(np.array)
ACTIONS = st.lists(st.integers(0, 2), min_size=N, max_size=N)


class Model:
    """One env of the vector, with its last observation and whether its episode has ended."""

    def __init__(self):
        self.env = Walk()

    def reset(self, seed=None):
        self.observation, self.ended = self.env.reset(seed=seed)[0], False

    def step(self, action, mode):
        if self.ended:
            self.reset()
            return 0.0, False, False
        self.observation, reward, terminated, truncated, _ = self.env.step(action)
        self.ended = terminated or truncated
        if self.ended and mode == "same_step":
            self.reset()
        return reward, terminated, truncated


@pytest.mark.parametrize("mode", ["same_step", "next_step", "disabled"])
@with_threads
def test_against_a_model(vec, backend, mode):
    envs = vec([Walk] * N, backend, autoreset=mode)
    counts = {"endings": 0, "restores": 0}

    class Machine(RuleBasedStateMachine):
        saved = None

        def check(self, observations):
            np.testing.assert_array_equal(observations, [model.observation for model in self.models])

        @initialize(seed=st.integers(0, 99))
        def start(self, seed):
            self.models = [Model() for _ in range(N)]
            for index, model in enumerate(self.models):
                model.reset(seed + index)
            envs.set_attr("gain", 1.0)
            self.check(envs.reset(seed=seed)[0])

        @rule(actions=ACTIONS, mask=st.none() | MASKS, times=st.integers(1, 4))
        def step(self, actions, mask, times):
            call = envs.step if mask is None else lambda actions: envs.step_masked(actions, mask)
            moving = [mask is None or mask[index] for index in range(N)]
            for _ in range(times):
                if mode == "disabled" and any(model.ended for model in np.array(self.models)[moving]):
                    with pytest.raises(RuntimeError, match="have ended"):
                        call(actions)
                    return
                observations, rewards, terminated, truncated, _ = call(actions)
                expected = [
                    model.step(action, mode) if moves else (0.0, False, False)
                    for model, action, moves in zip(self.models, actions, moving, strict=True)
                ]
                assert list(zip(rewards, terminated, truncated, strict=True)) == expected
                self.check(observations)
                counts["endings"] += (terminated | truncated).sum()

        @rule(mask=MASKS.filter(np.any), seed=st.none() | st.integers(0, 99))
        def reset_some(self, mask, seed):
            for index in np.flatnonzero(mask).tolist():
                self.models[index].reset(None if seed is None else seed + index)
            self.check(envs.reset(seed=seed, options={"reset_mask": mask})[0])

        @rule(index=st.integers(0, N - 1), gain=st.floats(-2, 2))
        def attributes(self, index, gain):
            self.models[index].env.gain = gain
            envs.set_attr("gain", gain, indices=[index])
            assert envs.get_attr("gain") == tuple(model.env.gain for model in self.models)
            with pytest.raises(AttributeError):
                envs.call("missing")

        @rule(actions=st.sampled_from([[0, 0], [0, 0, 3], [0, 0.5, 0], [[0]] * 3]))
        def bad_actions(self, actions):
            with pytest.raises((ValueError, RuntimeError), match=r"actions|have ended"):
                envs.step(actions)

        @rule()
        def snapshot(self):
            self.saved = pickle.dumps(envkit.snapshot(envs)), copy.deepcopy(self.models)

        @precondition(lambda self: self.saved)
        @rule()
        def restore(self):
            envkit.restore(envs, pickle.loads(self.saved[0]))
            self.models = copy.deepcopy(self.saved[1])
            counts["restores"] += 1

    run_state_machine_as_test(Machine, settings=settings(max_examples=15, stateful_step_count=25))
    assert all(counts.values())
