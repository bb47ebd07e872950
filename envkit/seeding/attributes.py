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

Key = tuple[str, ...]  # The layer's depth, the attribute, and the place inside it.
_SPACES = ("action_space", "observation_space")


def unseeded_attributes(env: gymnasium.Env[Any, Any], given: Container[int]) -> frozenset[Key]:
    """The spaces and generators that a new env made without a seed. Generators whose ids are in `given` are not."""
    found = {key: getattr(part, "_np_random", part) for key, part in _parts(env)}
    return frozenset(key for key, generator in found.items() if generator is None or _is_fresh(generator, given))


def seed_attributes(env: gymnasium.Env[Any, Any], seed: int, keys: Container[Key], actions: bool) -> None:
    """Seed `np_random`, the attributes in `keys`, and unused action spaces. With `actions`, used ones too."""
    if isinstance(vars(env.unwrapped).get("_np_random"), np.random.Generator | None):
        gymnasium.Env.reset(env.unwrapped, seed=seed)
    for key, part in _parts(env):
        if (actions or getattr(part, "_np_random", None) is None) if key[1] == "action_space" else key in keys:
            if isinstance(part, Space):
                part.seed(generators.digest(seed, key))
            else:
                generators.reseed(part.bit_generator, np.random.SeedSequence(generators.digest(seed, key)))


def copy_spaces(env: gymnasium.Env[Any, Any], shared: Container[int]) -> None:
    """Give `env` its own copy of each space whose id is in `shared`, as a class's or a module's is."""
    copies: dict[int, Any] = {}
    for layer in held_envs(env):
        for name, space in {**{name: getattr(type(layer), name, None) for name in _SPACES}, **vars(layer)}.items():
            if id(space) in shared and isinstance(space, Space):
                vars(layer)[name] = own = copy.deepcopy(space, copies)
                if "action_space" not in name:  # That one has this env's seed, if a factory gave it one.
                    own.seed()


def _is_fresh(generator: Any, given: Container[int]) -> bool:
    """Fresh entropy has 128 bits. A seed that large is replaced too, and the run still repeats."""
    bits = getattr(generator, "bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    return id(bits) not in given and isinstance(entropy, int) and entropy >= 2**64


def _parts(env: Any) -> Iterator[tuple[Key, Any]]:
    """Each generator and each leaf of a space, once, with a key that is the same in every process."""
    seen = {}
    for key, value in _attributes(env):
        for path, part in leaves(value) if isinstance(value, Space) else [((), value)]:
            if id(part) not in seen and key[1] != "_np_random":
                seen[id(part)] = part
                yield tuple(map(str, (*key, *path))), part


def held_envs(env: Any) -> list[Any]:
    """`env` and every env inside it, of any library, innermost first."""
    found = [env]
    for layer in found:
        for part in vars(layer).values():
            if is_env(type(part)) and all(part is not known for known in found):
                found.append(part)
    return found[::-1]


def _attributes(env: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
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
