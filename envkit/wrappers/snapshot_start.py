from collections.abc import Iterable
from copy import deepcopy
from itertools import takewhile
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from envkit.checks import real_number
from envkit.introspection.layers import layers
from envkit.logs import same_start
from envkit.outcomes.games import clear_score
from envkit.outcomes.scoring import counts_episode
from envkit.seeding import generators
from envkit.seeding.search import held_generators
from envkit.snapshots import check_fit, restore
from envkit.wrappers._starts import Starter
from envkit.wrappers.delayed_reward import DelayedReward
from envkit.wrappers.first_seed import FirstSeed
from envkit.wrappers.isolate_rng import IsolateRNG
from envkit.wrappers.record_trajectory import RecordTrajectory
from envkit.wrappers.reset_options import ResetOptions
from envkit.wrappers.time_observation import TimeObservation

_OUTERMOST = {"FirstSeed": FirstSeed, "ResetOptions": ResetOptions}
# These would carry the saved episode's past into the new one, and the saved observation may depend on them.
_BELONG_OUTSIDE = (DelayedReward, RecordTrajectory, TimeObservation, gymnasium.wrappers.TimeAwareObservation)


class SnapshotStart(Starter):
    """Starts episodes from states drawn uniformly from `starts`. The reset's info is then `{"start": index}`.

    Each start begins a new episode. Monitors inside count its return and length from 0, and time limits allow
    their full length. Random generators go on from where they were instead of going back, so one start has many
    futures, and `reset(seed=...)` fixes them all. An emulator's own frame limit and sticky-action draws are part
    of its state, and are restored. Where lives are episodes, only a new game draws a start.

    Args:
        env: An env that snapshots can save. Normalisers, TimeObservation, DelayedReward and RecordTrajectory must
            go outside this wrapper, and are refused inside it.
        starts: Pairs of `envkit.snapshot(env)` and the observation at that moment, which `reset` returns. They come
            from unfinished episodes of an env that was built as `env` is.
        probability: The chance of drawing a start. Otherwise the env's own start is kept.
    """

    def __init__(
        self, env: gymnasium.Env, starts: Iterable[tuple[dict[str, Any], Any]], probability: float = 1.0
    ) -> None:
        self._probability = real_number("probability", probability, 0, 1)
        self._starts = _checked_starts(env, starts)
        RecordConstructorArgs.__init__(self, _disable_deepcopy=True, starts=self._starts, probability=self._probability)
        super().__init__(env)

    def _start(
        self, observation: Any, info: dict[str, Any], options: dict[str, Any] | None, random: np.random.Generator
    ) -> tuple[Any, dict[str, Any]]:
        if random.random() >= self._probability:
            return observation, info
        index = int(random.integers(len(self._starts)))
        state, observation = self._starts[index]
        _restore_as_new_episode(self.env, state, random)
        return deepcopy(observation), {"start": index}

    def envkit_snapshot(self) -> np.random.Generator | None:
        """Save the generator alone. The starts are an argument, and would make every snapshot large."""
        return self._random

    def envkit_restore(self, state: np.random.Generator | None) -> None:
        """Go on with the saved generator."""
        self._random = state


def _checked_starts(env: gymnasium.Env, starts: Any) -> list[tuple[dict[str, Any], Any]]:
    for layer in layers(env):
        if isinstance(layer, _BELONG_OUTSIDE) or hasattr(type(layer), "update_running_mean"):
            raise ValueError(
                f"Every start would put {type(layer).__name__} back as it was when the snapshot was taken. "
                "Take the snapshots without it, and wrap it around SnapshotStart."
            )
    pairs = list(starts) if isinstance(starts, Iterable) else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError("starts must be a list of one or more pairs (envkit.snapshot(env), observation).")
    for index, (state, observation) in enumerate(pairs):
        check_fit(*_as_saved(env, state))
        # The right shape is enough for an array, because many envs stray outside their declared bounds.
        right_shape = isinstance(observation, np.ndarray) and observation.shape == env.observation_space.shape
        if not right_shape and observation not in env.observation_space:
            raise ValueError(f"The observation of starts[{index}] is not in the env's space, {env.observation_space}.")
    return [(state, deepcopy(observation)) for state, observation in pairs]


def _as_saved(env: gymnasium.Env, state: Any) -> tuple[gymnasium.Env, Any]:
    """Return the arguments of a `restore` that spares the global generators and `make_env`'s outermost layers.

    Stand-ins take the place of those that the snapshot has. The factories' `wrappers` lie inside them.
    """
    if not isinstance(state, dict):
        return env, state
    while isinstance(env, FirstSeed | ResetOptions | IsolateRNG):
        env = env.env
    names = (layer["name"] for layer in state.get("layers") or ())
    for name in reversed(list(takewhile(_OUTERMOST.__contains__, names))):
        env = _OUTERMOST[name](env)
    return env, {**state, "generators": []}


def _restore_as_new_episode(env: gymnasium.Env, state: dict[str, Any], random: np.random.Generator) -> None:
    """Restore `state` into an env that has just been reset, but keep its counters and its generators' states.

    A generator that only `state` has gets a new stream, which follows from `random` but draws nothing from it.
    """
    env, state = _as_saved(env, state)
    stack = layers(env)
    kept = [(layer, _kept_attributes(layer)) for layer in stack]
    before = {place: generators.get_state(generator) for place, generator in held_generators(stack).items()}
    with same_start():
        restore(env, state)
    for layer, attributes in kept:
        vars(layer).update(attributes)
    clear_score(env)
    for place, generator in held_generators(stack).items():
        if place in before:
            generators.set_state(generator, before[place])
        else:
            origins = [generators.origin(each) for each in (random.bit_generator, generator)]
            generators.reseed(generator, np.random.SeedSequence(origins))


def _kept_attributes(layer: gymnasium.Env) -> dict[str, Any]:
    counts = layer is not layer.unwrapped and (isinstance(layer, gymnasium.wrappers.TimeLimit) or counts_episode(layer))
    return {name: value for name, value in vars(layer).items() if counts or name == "_np_random_seed"}
