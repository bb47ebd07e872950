"""The spaces and generators in an env's attributes, which Gymnasium's `reset(seed=...)` does not reach."""

import copy
import gc
from collections.abc import Callable, Container, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space

from envkit.seeding import generators
from envkit.seeding.search import is_env
from envkit.spaces import leaves

Key = tuple[str, ...]  # The layer's depth, the attribute, and the place inside it.
_SEEDABLE = (Space, np.random.Generator, np.random.RandomState)
_SPACES = ("action_space", "observation_space")


def unseeded_attributes(env: gymnasium.Env[Any, Any], given: Container[int]) -> frozenset[Key]:
    """The spaces and generators that a new env made without a seed. Generators whose ids are in `given` are not."""
    found = {key: getattr(part, "_np_random", part) for key, part in _parts(env)}
    return frozenset(key for key, generator in found.items() if generator is None or _is_fresh(generator, given))


def seed_attributes(env: gymnasium.Env[Any, Any], seed: int, keys: Container[Key], actions: bool) -> None:
    """Seed `np_random`, the attributes in `keys`, and unused action spaces. With `actions`, used ones too."""
    if isinstance(env.unwrapped._np_random, np.random.Generator | None):
        gymnasium.Env.reset(env.unwrapped, seed=seed)
    for key, part in _parts(env):
        if (actions or getattr(part, "_np_random", None) is None) if key[1] == "action_space" else key in keys:
            if isinstance(part, Space):
                part.seed(generators.digest(seed, key))
            else:
                generator = getattr(part, "bit_generator", part)
                generators.reseed(generator, np.random.SeedSequence(generators.digest(seed, key)))


def copy_spaces(env: gymnasium.Env[Any, Any], shared: Container[int]) -> None:
    """Give `env` its own copy of each space whose id is in `shared`, as a class's or a module's is."""
    copies: dict[int, Any] = {}
    for layer in held_envs(env):
        of_class = {name: getattr(layer, name) for name in _SPACES if id(getattr(type(layer), name, None)) in shared}
        for name, space in (of_class | _attributes(layer, lambda value: id(value) in shared)).items():
            setattr(layer, name, own := copy.deepcopy(space, copies))
            if "action_space" not in name:  # That one has this env's seed, if a factory gave it one.
                own.seed()


def held_envs(env: Any) -> list[Any]:
    """`env` and every env inside it, of any library, innermost first."""
    found = [env]
    for layer in found:
        found += [part for part in values(layer) if is_env(type(part)) and id(part) not in map(id, found)]
    return found[::-1]


def values(layer: Any) -> list[Any]:
    """The values of an object's attributes. Reading its `__dict__` would slow all later access to them by a tenth."""
    held = [part for part in gc.get_referents(layer) if part is not type(layer)]
    return list(held[0].values()) if len(held) == 1 and type(held[0]) is dict else held


def _attributes(layer: Any, wanted: Callable[[Any], bool]) -> dict[str, Any]:
    return {name: v for name, v in vars(layer).items() if wanted(v)} if any(map(wanted, values(layer))) else {}


def _is_fresh(generator: Any, given: Container[int]) -> bool:
    """Fresh entropy has 128 bits. A seed that large is replaced too, and the run still repeats."""
    bits = getattr(generator, "_bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    return id(bits) not in given and id(generator) not in given and isinstance(entropy, int) and entropy >= 2**64


def _parts(env: Any) -> Iterator[tuple[Key, Any]]:
    """Each generator and each leaf of a space, once, with a key that is the same in every process."""
    layers, found = list(enumerate(held_envs(env))), dict[tuple[Any, ...], Any]()
    for name in _SPACES:
        for depth, layer in layers:
            if isinstance(space := getattr(layer, name, None), Space):
                found[depth, name] = space
            elif callable(space):  # PettingZoo has one for each agent.
                found |= {(depth, name, agent): space(agent) for agent in getattr(layer, "possible_agents", ())}
    known = {id(env.unwrapped._np_random), id(generators.NUMPY), *map(id, found.values())}
    for depth, layer in layers:
        others = _attributes(layer, lambda v: isinstance(v, _SEEDABLE) and id(v) not in known)
        found |= {(depth, name): value for name, value in others.items()}
    seen = set()
    for key, value in found.items():
        for path, part in leaves(value):
            if id(part) not in seen:
                seen.add(id(part))
                yield tuple(map(str, (*key, *path))), part
