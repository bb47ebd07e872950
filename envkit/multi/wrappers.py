"""The layers that `make_vec` adds to a PettingZoo parallel env. Importing this imports PettingZoo."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeAlias

import gymnasium
from pettingzoo import ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel_wrapper
from pettingzoo.utils.wrappers import (
    AssertOutOfBoundsWrapper,
    BaseParallelWrapper,
    BaseWrapper,
    ClipOutOfBoundsWrapper,
    OrderEnforcingWrapper,
)

from envkit.introspection.layers import layers
from envkit.logs.writer import LogWriter, Position
from envkit.multi.rows import Info, possible_agents, staying

Parallel: TypeAlias = ParallelEnv[Any, Any, Any]
_TOTALS = ("alive", "returns", "lengths", "last_infos", "reports")
_BOOKKEEPING = ("agents", "agent_selection", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos")


class _Wrapper(BaseParallelWrapper[Any, Any, Any]):
    @property
    def agents(self) -> list[Any]:
        return self.env.agents

    @agents.setter
    def agents(self, agents: list[Any]) -> None:  # A wrapper outside may remove agents from the env in this way.
        self.env.agents = agents


class ParallelTimeLimit(_Wrapper):
    """Truncates the agents that are left after `max_episode_steps` steps."""

    def __init__(self, env: Parallel, max_episode_steps: int) -> None:
        super().__init__(env)
        self._saved_kwargs = {"max_episode_steps": max_episode_steps}  # A snapshot must have the same.
        self._limit, self._steps = max_episode_steps, 0

    @_Wrapper.agents.getter  # type: ignore[attr-defined, untyped-decorator]
    def agents(self) -> list[Any]:
        return self.env.agents if self._steps < self._limit else []

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: dict[Any, Any]) -> Any:
        if self._steps >= self._limit:  # SuperSuit's black_death takes one more step, with no agents.
            return {}, {}, {}, {}, {}
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        self._steps += 1
        if self._steps >= self._limit:  # As in Gymnasium, an agent that terminates in this very step has both flags.
            truncated = {**truncated, **dict.fromkeys((*terminated, *self.env.agents), True)}
        return observations, rewards, terminated, truncated, infos


class ParallelMonitor(_Wrapper):
    """Logs a row for each agent that acted, when the last one leaves. An agent that comes back goes on counting.

    Args:
        env: A parallel env.
        open_log: Returns the log, given its extra columns.
        info_keywords: Keys of each agent's own last info.
    """

    reports_episodes = True

    def __init__(
        self, env: Parallel, open_log: Callable[[tuple[str, ...]], LogWriter], info_keywords: tuple[str, ...]
    ) -> None:
        super().__init__(env)
        self._order = possible_agents(env)
        self._keywords = tuple(key for key in info_keywords if key != "agent")
        self._writer = open_log((*self._keywords, "agent"))
        self.log_path = self._writer.path
        self._alive: set[Any]
        self._start(set())

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self._start(set(self.env.agents))
        return result

    def step(self, actions: dict[Any, Any]) -> Any:
        result = _, rewards, terminated, truncated, infos = self.env.step(actions)
        acted, returns, lengths = self._alive, self._returns, self._lengths
        self._alive = alive = staying(self.env.agents, terminated, truncated)
        for agent in acted | alive:
            returns[agent] = returns.get(agent, 0.0) + float(rewards.get(agent, 0.0))
            lengths[agent] = lengths.get(agent, 0) + (agent in acted)
            if self._keywords:
                self._last_infos[agent] = dict(infos.get(agent) or {})
        if not alive:  # A wrapper outside may reset the env before anybody asks.
            self._finish()
        return result

    def log_position(self) -> Position:
        """As `Monitor.log_position`."""
        return self._writer.position()

    def rewind_log(self, position: Position) -> None:
        """As `Monitor.rewind_log`."""
        self._writer.rewind(position)

    def envkit_snapshot(self) -> dict[str, Any]:
        """Save the running totals, and where the log ends."""
        return {"position": self.log_position(), **{key: getattr(self, f"_{key}") for key in _TOTALS}}

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """Go on from the saved totals, and take the log back."""
        for key in _TOTALS:
            setattr(self, f"_{key}", state[key])
        self.rewind_log(state.get("position"))

    def _finish(self) -> dict[Any, Info]:
        """End the episode, if only a wrapper outside has done so, and return each agent's report."""
        lengths, self._alive = self._lengths.copy(), set()
        self._lengths.clear()
        for agent in self._order:
            if lengths.get(agent):
                info = {**self._last_infos.get(agent, {}), "agent": agent}
                self._reports[agent] = report = self._writer.write(self._returns[agent], lengths[agent], info)
                del report["agent"]  # The row says which it is, and an info without text stays in shared memory.
        return self._reports

    def _start(self, alive: set[Any]) -> None:
        self._alive = alive
        self._returns: dict[Any, float] = {}
        self._lengths: dict[Any, int] = {}
        self._last_infos: dict[Any, Info] = {}
        self._reports: dict[Any, Info] = {}


class Shortcut(BaseWrapper[Any, Any, Any]):
    """Reads a turn-based env's bookkeeping from the env itself. Its methods still run through the layers between."""

    envkit_ignores = ("_game",)

    def __init__(self, env: Any, game: Any) -> None:
        super().__init__(env)
        self._game = game


def _forwarded(name: str) -> property:
    return property(attrgetter(f"_game.{name}"), lambda self, value: setattr(self._game, name, value))


for _name in _BOOKKEEPING:
    setattr(Shortcut, _name, _forwarded(_name))


def add_shortcuts(env: Parallel) -> None:
    """Speed up the parallel envs that PettingZoo makes of turn-based ones, as most of its own are. No result changes.

    Its conversion reads the bookkeeping dozens of times a step, each time through every wrapper's `__getattr__`.
    """
    stack = layers(env)
    for depth, layer in enumerate(stack):
        between = stack[depth + 1 : -1]
        if type(layer) is aec_to_parallel_wrapper and between and all(map(_only_checks, between)):
            layer.aec_env = Shortcut(layer.aec_env, stack[-1])


def _only_checks(layer: Any) -> bool:
    stock = type(layer) in (OrderEnforcingWrapper, AssertOutOfBoundsWrapper, ClipOutOfBoundsWrapper)
    return stock and vars(layer).keys().isdisjoint((*_BOOKKEEPING, "last"))


def limit_time(env: Parallel, steps: int | None) -> Parallel:
    """Apply `max_episode_steps`. A wrapper cannot lift the limit that an env keeps itself."""
    own = getattr(env.unwrapped, "max_cycles", None)
    if steps is not None and isinstance(own, int) and not 0 < steps <= own:
        raise ValueError(
            f"max_episode_steps={steps} cannot be reached: the env ends its own episodes after max_cycles={own}. "
            "Raise that instead, as in env_kwargs={'max_cycles': ...}."
        )
    return env if steps is None or steps == -1 else ParallelTimeLimit(env, steps)


def wrapped(env: Parallel, wrapper: Callable[[Any], Any]) -> Parallel:
    """Apply an entry of `wrappers=`."""
    kind = getattr(wrapper, "func", wrapper)
    result = None if isinstance(kind, type) and issubclass(kind, gymnasium.Env) else wrapper(env)
    if not isinstance(result, ParallelEnv):
        raise TypeError(
            f"The wrappers of a PettingZoo parallel env must return a ParallelEnv, as PettingZoo's and SuperSuit's do, "
            f"but {kind!r} does not. Vector wrappers go around make_vec's result, and a conversion to a Gymnasium env "
            "goes inside the env function."
        )
    return result
