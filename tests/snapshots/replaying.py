"""Playing on from a snapshot."""

import pickle
from copy import deepcopy

import numpy as np
from gymnasium.vector import VectorEnv

import envkit


def play(env, steps):
    """Observations, rewards and flags under actions from the env's own action space, and how many episodes ended."""
    results, endings = [], 0
    for _ in range(steps):
        *result, info = env.step(env.action_space.sample())
        episode = info.get("final_info", info).get("episode", {})
        results.append(deepcopy([*result, list(info.get("final_obs", ())), episode.get("r"), episode.get("l")]))
        endings += np.sum(result[2] | result[3])
        if not isinstance(env, VectorEnv) and (result[2] or result[3]):
            results.append(deepcopy(env.reset()[0]))
    return results, endings


def started(env, steps=7):
    env.reset(seed=1)
    env.action_space.seed(2)
    play(env, steps)
    return env


def assert_replays(make, steps=40, before=7):
    """A snapshot leaves its env undisturbed, and replays in a new env and in its own, over several episodes."""
    env, undisturbed, new = started(make(), before), started(make(), before), make()
    state = envkit.snapshot(env)
    expected = play(undisturbed, steps)
    assert expected[1] >= 2
    np.testing.assert_equal(play(env, steps), expected)
    for target in (new, env):
        envkit.restore(target, pickle.loads(pickle.dumps(state)))
        state = envkit.snapshot(target)  # What was restored can be saved again.
        np.testing.assert_equal(play(target, steps), expected)
