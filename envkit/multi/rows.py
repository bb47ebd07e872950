"""A PettingZoo parallel env as the stepping loop sees it: one env with a row for each of its agents."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import gymnasium
import numpy as np

from envkit.introspection.layers import layers
from envkit.logs.episodes import set_aside
from envkit.spaces import assemble, copied, is_array, leaves
from envkit.wrappers.isolate_rng import IsolateInVector

Info = dict[str, Any]
_RUNNING, _TERMINATED, _TRUNCATED = range(3)  # An agent that left with both flags has their sum.


class _Flags(list[bool]):
    """A flag for each agent. It is true if any of them is."""

    def __bool__(self) -> bool:
        return True in self


class ParallelRows(gymnasium.Env[Any, Any]):
    """Takes a list of actions and returns lists, in the order of `possible_agents`.

    An absent agent shows zeros and is paid 0. All rows end together, when the last agent leaves, each with the flag
    with which its own agent left. An agent that never acted is terminated, as there is nothing to bootstrap from.

    Args:
        env: A parallel env.
        reports: Called at the end of an episode, for each agent's `info["episode"]`. The reports do not travel in the
            env's infos, because wrappers drop those of agents that have left.

    Attributes:
        parallel_env: The env itself.
        row_agents: Each row's agent.
    """

    envkit_ignores = ("_zeros", "_reports", "_known", "_own_keys")
    _last_seen: Mapping[int, Any] = MappingProxyType({})  # By row, for the agents that were truncated early.

    def __init__(self, env: Any, reports: Callable[[], Mapping[Any, Info]] | None = None) -> None:
        self.parallel_env = env
        self.row_agents = possible_agents(env)
        self.observation_space = _common_space(env.observation_space, self.row_agents, "observation")
        self.action_space = _common_space(env.action_space, self.row_agents, "action")
        self.metadata, self.render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        parts: list[Any] = [part for _, part in leaves(self.observation_space)]
        if not all(map(is_array, parts)):
            raise TypeError(f"An absent agent shows zeros, which {self.observation_space} does not have. Use arrays.")
        self._zeros = assemble(self.observation_space, (np.zeros(part.shape, part.dtype) for part in parts))
        self._reports, self._known = reports, frozenset(self.row_agents)
        self._own_keys = ("alive",) if reports is None else ("alive", "episode")
        self._exits = [_RUNNING] * len(self.row_agents)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.parallel_env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(f"A parallel env's reset must return (observations, infos), not {result!r:.80}.")
        (observations, infos), alive = result, self.parallel_env.agents
        if not alive:
            raise ValueError("A parallel env must have at least one agent in `agents` after a reset.")
        self._check_agents(alive, observations)
        self._exits, self._last_seen = [_RUNNING] * len(self.row_agents), {}
        seen = [observations[agent] if agent in alive else self._zeros for agent in self.row_agents]
        return seen, [self._info(infos.get(agent), agent in alive) for agent in self.row_agents]

    def step(self, actions: Sequence[Any]) -> Any:
        env, agents, exits = self.parallel_env, self.row_agents, self._exits
        listed = set(env.agents)
        acting = {agent: actions[row] for row, agent in enumerate(agents) if agent in listed and not exits[row]}
        observations, rewards, terminated, truncated, infos = env.step(acting.copy())
        alive = staying(env.agents, terminated, truncated)
        self._check_agents(alive, observations)
        seen, paid, told = [], [], []
        for row, agent in enumerate(agents):
            stays, acted = agent in alive, agent in acting
            if stays:
                exits[row] = _RUNNING
            elif acted:
                exits[row] = _TERMINATED * bool(terminated.get(agent)) + _TRUNCATED * bool(truncated.get(agent))
                if alive and exits[row] == _TRUNCATED and agent in observations:
                    self._last_seen = {**self._last_seen, row: copied(self.observation_space, observations[agent])}
            # A row that goes on after its agent has left shows zeros. A row that ends now shows what its agent saw.
            shown = stays or (acted and not alive and agent in observations)
            seen.append(observations[agent] if shown else self._zeros)
            if not (alive or acted) and exits[row] == _TRUNCATED:  # Trainers bootstrap from this.
                seen[row] = self._last_seen.get(row, self._zeros)
            paid.append(float(rewards.get(agent, 0.0)) if stays or acted else 0.0)
            told.append(self._info(infos.get(agent), stays))
        if alive:
            return seen, paid, False, False, told
        reports = {} if self._reports is None else self._reports()
        for agent, info in zip(agents, told, strict=True):
            if agent in reports:
                info["episode"] = reports[agent]
        return seen, paid, _Flags(e != _TRUNCATED for e in exits), _Flags(e >= _TRUNCATED for e in exits), told

    def set_wrapper_attr(self, name: str, value: Any, **_: Any) -> Any:
        return set_attribute(self.parallel_env, name, value)

    def close(self) -> None:
        self.parallel_env.close()

    def _info(self, info: Info | None, alive: bool) -> Info:
        if not info:
            return {"alive": alive}
        if not isinstance(info, dict):
            raise TypeError(f"Each agent's info must be a dict, but one is {info!r:.80}.")
        for key in self._own_keys:
            if key in info:
                info = set_aside(info, key)
        return {**info, "alive": alive}

    def _check_agents(self, alive: Iterable[Any], observations: Mapping[Any, Any]) -> None:
        for agent in alive:
            if agent not in self._known:
                raise ValueError(f"The agent {agent!r} has no row. Add it to possible_agents in the env's constructor.")
            if agent not in observations:
                raise ValueError(f"The agent {agent!r} is in the env's `agents`, but it was given no observation.")


def possible_agents(env: Any) -> tuple[Any, ...]:
    agents = tuple(getattr(env, "possible_agents", ()))
    if not agents or len(set(agents)) < len(agents):
        raise TypeError(
            "A parallel env's constructor must set possible_agents and name each agent once, so that each can have a "
            f"row of its own. This one has {list(agents) or 'none'}."
        )
    return agents


def declared_name(env: Any) -> str | None:
    """What a PettingZoo env has in place of an id, such as "simple_spread_v3"."""
    return (getattr(env.unwrapped, "metadata", None) or {}).get("name")


def staying(agents: Iterable[Any], terminated: Mapping[Any, bool], truncated: Mapping[Any, bool]) -> set[Any]:
    """The agents that act next. Some envs still list those that have just left."""
    return {agent for agent in agents if not (terminated.get(agent) or truncated.get(agent))}


def stacked(states: Sequence[Any]) -> Any:
    """The global states of several envs as one batch. A dict gets a batch for each key."""
    if isinstance(states[0], Mapping):
        return {key: stacked([state[key] for state in states]) for key in states[0]}
    return np.stack(states)


def is_pettingzoo(env: Any, kind: str = "ParallelEnv") -> bool:
    return isinstance(env, getattr(sys.modules.get("pettingzoo"), kind, ()))


def as_env(built: Any, maker: Any = None) -> gymnasium.Env[Any, Any]:
    """What the env function `maker` returned, as an env for the stepping loop."""
    if isinstance(built, gymnasium.Env):
        return built
    if is_pettingzoo(built):
        return ParallelRows(built)
    if is_pettingzoo(built, "AECEnv"):
        raise TypeError(
            "A turn-based PettingZoo env cannot be stepped in rows. Use its parallel_env, "
            "or play one agent with envkit.multi.AgainstOpponents."
        )
    name = "The env function" if maker is None else repr(maker)
    raise TypeError(f"{name} must return a gymnasium.Env, but it returned {built!r:.80}.")


def inside(env: Any) -> Any:
    """What the env function returned, without the layers that a vector env adds."""
    env = env.env if type(env) is IsolateInVector else env
    return env.parallel_env if type(env) is ParallelRows else env


def get_attribute(env: Any, name: str) -> Any:
    """Gymnasium's `get_wrapper_attr`, for PettingZoo's envs too."""
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name)
    if name == "get_wrapper_attr":
        return partial(get_attribute, env)
    if name == "set_wrapper_attr":
        return partial(set_attribute, env)
    if name == "has_wrapper_attr":
        return lambda key: any(hasattr(layer, key) for layer in layers(env))
    return getattr(next((layer for layer in layers(env) if hasattr(layer, name)), env), name)


def set_attribute(env: Any, name: str, value: Any) -> None:
    """Gymnasium's `set_wrapper_attr`, for PettingZoo's envs too, whose wrappers seem to have what is inside them."""
    if isinstance(env, gymnasium.Env):
        env.set_wrapper_attr(name, value)
    else:
        setattr(next((layer for layer in layers(env) if name in dir(layer)), env), name, value)


def _common_space(space_of: Any, agents: Sequence[Any], kind: str) -> gymnasium.Space[Any]:
    first = space_of(agents[0])
    if others := [f"{agent!r} has {space_of(agent)}" for agent in agents[1:] if space_of(agent) != first]:
        more = f" and {len(others) - 3} more differ" if len(others) > 3 else ""
        raise ValueError(
            f"All agents need the same {kind} space, but {agents[0]!r} has {first} while {', '.join(others[:3])}{more}."
            " SuperSuit pads them: wrappers=[supersuit.pad_observations_v0, supersuit.pad_action_space_v0]."
        )
    return first
