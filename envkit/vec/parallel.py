"""A PettingZoo parallel env as the stepping loop sees it: one env with a row for each of its agents."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np

from envkit.spaces import assemble, is_array, leaves

_RUNNING, _TERMINATED, _TRUNCATED = range(3)


class _Flags(list[bool]):
    """A flag for each agent. It is true if any of them is."""

    def __bool__(self) -> bool:
        return True in self


class ParallelRows(gymnasium.Env[Any, Any]):
    """Takes a list of actions and returns lists, in the order of `possible_agents`.

    An absent agent shows zeros and is paid 0. All rows end together, when the last agent leaves, each with the flag
    with which its own agent left. An agent that never joined is terminated, as there is nothing to bootstrap from.

    Attributes:
        parallel_env: The env itself.
        row_agents: Each row's agent.
    """

    _envkit_state: ClassVar[dict[str, str]] = {"exits": "_exits"}

    def __init__(self, env: Any) -> None:
        if not getattr(env, "possible_agents", None):
            raise TypeError("A parallel env needs possible_agents, so that each agent can have a row of its own.")
        self.parallel_env = env
        self.row_agents = tuple(env.possible_agents)
        self.observation_space = _common_space(env.observation_space, self.row_agents, "observation")
        self.action_space = _common_space(env.action_space, self.row_agents, "action")
        self.metadata, self.render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        parts: list[Any] = [part for _, part in leaves(self.observation_space)]
        if not all(map(is_array, parts)):
            raise TypeError(f"An absent agent shows zeros, which {self.observation_space} does not have. Use arrays.")
        self._zeros = assemble(self.observation_space, (np.zeros(part.shape, part.dtype) for part in parts))
        self._exits = [_RUNNING] * len(self.row_agents)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self.parallel_env.reset(seed=seed, options=options)
        alive = self.parallel_env.agents
        if not alive:
            raise ValueError("A parallel env must have at least one agent after a reset.")
        self._exits = [_RUNNING] * len(self.row_agents)
        seen = [observations[agent] if agent in alive else self._zeros for agent in self.row_agents]
        return seen, [{**infos.get(agent, {}), **_alive(agent in alive, infos.get(agent))} for agent in self.row_agents]

    def step(self, actions: Sequence[Any]) -> Any:
        env, agents, exits = self.parallel_env, self.row_agents, self._exits
        acting = set(env.agents)
        observations, rewards, terminated, truncated, infos = env.step(
            {agent: action for agent, action in zip(agents, actions, strict=True) if agent in acting}
        )
        alive = {agent for agent in env.agents if not (terminated.get(agent) or truncated.get(agent))}
        seen, paid, told, over, cut = [], [], [], _Flags(), _Flags()
        for row, agent in enumerate(agents):
            present = agent in acting or agent in alive
            if agent in alive:
                exits[row] = _RUNNING
            elif present:
                exits[row] = _TERMINATED * bool(terminated.get(agent)) + _TRUNCATED * bool(truncated.get(agent))
            # A row that goes on after its agent has left shows zeros. A row that ends now shows what its agent saw.
            shown = agent in alive or (present and not alive and agent in observations)
            seen.append(observations[agent] if shown else self._zeros)
            paid.append(float(rewards.get(agent, 0.0)) if present else 0.0)
            info = infos.get(agent)
            told.append({**info, **_alive(agent in alive, info)} if info else {"alive": agent in alive})
            over.append(not alive and exits[row] != _TRUNCATED)
            cut.append(not alive and exits[row] >= _TRUNCATED)
        return seen, paid, over, cut, told

    def set_wrapper_attr(self, name: str, value: Any, **_: Any) -> Any:
        return set_attribute(self.parallel_env, name, value)

    def close(self) -> None:
        self.parallel_env.close()


def is_pettingzoo(env: Any, kind: str = "ParallelEnv") -> bool:
    return isinstance(env, getattr(sys.modules.get("pettingzoo"), kind, ()))


def as_env(built: Any) -> gymnasium.Env[Any, Any]:
    """What an env function returned, as an env for the stepping loop."""
    if isinstance(built, gymnasium.Env):
        return built
    if is_pettingzoo(built):
        return ParallelRows(built)
    if is_pettingzoo(built, "AECEnv"):
        raise TypeError(
            "A turn-based PettingZoo env cannot be stepped in rows. Use its parallel_env, "
            "or play one agent with envkit.multi.AgainstOpponents."
        )
    raise TypeError(f"The env function must return a gymnasium.Env, but it returned {built!r:.80}.")


def inside(env: Any) -> Any:
    """The inverse of `as_env`."""
    return env.parallel_env if type(env) is ParallelRows else env


def layers(env: Any) -> list[Any]:
    """Every layer of a Gymnasium or a PettingZoo env, outermost first."""
    found = [env]
    while isinstance(found[-1], gymnasium.Wrapper) or not isinstance(found[-1], gymnasium.Env):
        inner = [layer for name in ("env", "aec_env") if (layer := vars(found[-1]).get(name)) is not None]
        if not inner or not hasattr(inner[0], "unwrapped"):
            break
        found.append(inner[0])
    return found


def get_attribute(env: Any, name: str) -> Any:
    """Gymnasium's `get_wrapper_attr`, for PettingZoo's envs too."""
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name)
    if name in ("get_wrapper_attr", "has_wrapper_attr"):
        has = lambda key: any(hasattr(layer, key) for layer in layers(env))  # noqa: E731
        return has if name == "has_wrapper_attr" else lambda key: get_attribute(env, key)
    return getattr(next((layer for layer in layers(env) if hasattr(layer, name)), env), name)


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Gymnasium's `set_wrapper_attr`, for PettingZoo's envs too, whose wrappers seem to have what is inside them."""
    if isinstance(env, gymnasium.Env):
        env.set_wrapper_attr(name, value)
    else:
        setattr(next((layer for layer in layers(env) if name in dir(layer)), env), name, value)


def _alive(alive: bool, info: dict[str, Any] | None) -> dict[str, Any]:
    return {"alive": alive, "env_alive": info["alive"]} if info and "alive" in info else {"alive": alive}


def _common_space(space_of: Any, agents: Sequence[Any], kind: str) -> gymnasium.Space[Any]:
    first = space_of(agents[0])
    for agent in agents[1:]:
        if space_of(agent) != first:
            wrapper = "pad_observations_v0" if kind == "observation" else "pad_action_space_v0"
            raise ValueError(
                f"All agents need the same {kind} space, but {agents[0]!r} has {first} and {agent!r} has "
                f"{space_of(agent)}. Pad them with wrappers=[supersuit.{wrapper}]."
            )
    return first
