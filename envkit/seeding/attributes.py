"""The spaces and generators in an env's attributes, which Gymnasium's `reset(seed=...)` does not reach."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space

from envkit.seeding import generators
from envkit.seeding.search import is_env
from envkit.spaces import leaves

_SPACES = ("action_space", "observation_space")


def seed_attributes(env: gymnasium.Env[Any, Any], seed: int, actions: bool) -> None:
    """Seed `np_random`, and each space and NumPy generator that nobody seeded. With `actions`, any action space."""
    if isinstance(vars(env.unwrapped).get("_np_random"), np.random.Generator | None):
        gymnasium.Env.reset(env.unwrapped, seed=seed)
    seen = set()
    for (depth, name, *key), value in _attributes(env):
        for path, part in leaves(value) if isinstance(value, Space) else [((), value)]:
            if id(part) in seen:
                continue
            seen.add(id(part))
            own = generators.digest(seed, depth, name, *map(str, (*key, *path)))
            if isinstance(part, np.random.Generator):
                if _is_unseeded(part):
                    generators.reseed(part.bit_generator, np.random.SeedSequence(own))
            elif (used := getattr(part, "_np_random", None)) is None or (
                actions if name == "action_space" else _is_unseeded(used)
            ):
                part.seed(own)


def copy_spaces(env: gymnasium.Env[Any, Any], shared: Container[int]) -> None:
    """Give `env` its own copy of each space whose id is in `shared`, as a class's or a module's is."""
    copies: dict[int, Any] = {}
    for layer in held_envs(env):
        for name, space in {**{name: getattr(type(layer), name, None) for name in _SPACES}, **vars(layer)}.items():
            if id(space) in shared and isinstance(space, Space):
                vars(layer)[name] = own = copy.deepcopy(space, copies)
                if "action_space" not in name:  # That one has this env's seed, if a factory gave it one.
                    own.seed()


def _is_unseeded(generator: Any) -> bool:
    """Fresh entropy has 128 bits, and so have the seeds that `seed_attributes` gives."""
    sequence = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    entropy = getattr(sequence, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64 and not sequence.spawn_key  # type: ignore[union-attr]


def held_envs(env: Any) -> list[Any]:
    """`env` and every env inside it, of any library, innermost first."""
    found = [env]
    for layer in found:
        for part in vars(layer).values():
            if is_env(type(part)) and all(part is not known for known in found):
                found.append(part)
    return found[::-1]


def _attributes(env: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each space and generator, with a key that is the same in every process."""
    layers = held_envs(env)
    for name in _SPACES:
        for depth, layer in enumerate(layers):
            if isinstance(space := getattr(layer, name, None), Space):
                yield (depth, name), space
            elif callable(space):  # PettingZoo has one for each agent.
                yield from (((depth, name, agent), space(agent)) for agent in getattr(layer, "possible_agents", ()))
    for depth, layer in enumerate(layers):
        held = list(vars(layer).items())
        yield from (((depth, name), value) for name, value in held if isinstance(value, Space | np.random.Generator))
