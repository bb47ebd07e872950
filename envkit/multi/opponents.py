"""One agent's view of a PettingZoo env, with a fixed policy playing the others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers.utils import create_zero_array

from envkit.checks import signature
from envkit.extras import require

if TYPE_CHECKING:
    from pettingzoo import AECEnv, ParallelEnv

_Step = tuple[Any, float, bool, bool, dict[str, Any]]


class AgainstOpponents(gymnasium.Env[Any, Any]):
    """A single-agent env, in which `opponent` plays all the other agents of a PettingZoo env.

    A step lasts until the agent's next turn, and pays all that the agent earned on the way. The episode ends when the
    agent leaves the game, whoever caused that. What it earns before its first turn is paid with its first step. If
    the game is over before that turn, the first step ignores its action and reports the ending.

    Args:
        env: A `ParallelEnv`, or a turn-based `AECEnv`.
        agent: One of its `possible_agents`.
        opponent: `opponent(observation, agent)` returns that agent's action. If it has a parameter named `info`, it
            also gets that agent's info, where some envs put the action mask.

    Attributes:
        game: The PettingZoo env.
    """

    def __init__(
        self, env: AECEnv[Any, Any, Any] | ParallelEnv[Any, Any, Any], agent: Hashable, opponent: Callable[..., Any]
    ) -> None:
        pettingzoo = require("pettingzoo", "multi")
        if not isinstance(env, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
            hint = " Call it to build the env." if callable(env) else ""
            raise TypeError(f"env must be a PettingZoo ParallelEnv or AECEnv, not {env!r:.80}.{hint}")
        if agent not in getattr(env, "possible_agents", [agent]):
            raise ValueError(f"agent must be one of the env's agents, {env.possible_agents}, not {agent!r}.")
        self.game: Any = env
        self.agent, self.opponent = agent, opponent
        self.observation_space, self.action_space = env.observation_space(agent), env.action_space(agent)
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        self._takes_turns = isinstance(env, pettingzoo.AECEnv)
        self._observations: Mapping[Any, Any] = {}  # With `_infos`, what a parallel env last showed each agent.
        self._infos: Mapping[Any, Any] = {}
        self._turn: _Step | None = None  # The agent's latest turn, with what it has earned and not been paid.
        self._needs_reset = True

    @property
    def opponent(self) -> Callable[..., Any]:
        """Set this, or call `envs.set_attr("opponent", f)`, to change the opponent from its next move on."""
        return self._opponent

    @opponent.setter
    def opponent(self, opponent: Callable[..., Any]) -> None:
        if not callable(opponent):
            raise TypeError(f"opponent must be a function of (observation, agent), not {opponent!r:.80}.")
        self._opponent, self._wants_info = opponent, "info" in signature(opponent).parameters

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start a game, and let the opponents play until the agent's first turn."""
        super().reset(seed=seed)
        self._turn, self._needs_reset = None, True
        started = self.game.reset(seed=seed, options=options)
        if self._takes_turns:
            self._turn = self._next_turn()
        else:
            self._observations, self._infos = started
            self._turn = self._first_round()
        self._needs_reset = False
        return self._turn[0], dict(self._turn[4])

    def step(self, action: Any) -> _Step:
        """Play `action`, and let the opponents play until the agent's next turn."""
        if self._needs_reset or self._turn is None:
            raise gymnasium.error.ResetNeeded("No episode is in progress. Call reset() first.")
        _, unpaid, *ended, _ = turn = self._turn
        self._needs_reset = True  # An error in an opponent would leave the game in the middle of a round.
        if any(ended):
            unpaid = 0.0
        elif self._takes_turns:
            self.game.step(action)
            turn = self._next_turn()
        else:
            turn = self._round({self.agent: action})
        observation, reward, terminated, truncated, info = turn
        self._turn, self._needs_reset = (observation, 0.0, terminated, truncated, info), terminated or truncated
        return observation, unpaid + reward, terminated, truncated, dict(info)

    def action_masks(self) -> np.ndarray:
        """The legal moves as bools, in the layout that MaskablePPO takes.

        They are the `"action_mask"` of the observation or of the info. With neither, or when the game is over, every
        move is allowed.
        """
        if self._turn is None:
            raise gymnasium.error.ResetNeeded("There are no legal moves before the first reset().")
        observation, _, terminated, truncated, info = self._turn
        found = [part["action_mask"] for part in (observation, info) if _has_mask(part)]
        if found and not (terminated or truncated):
            parts = found[0] if isinstance(found[0], tuple) else [found[0]]  # A MultiDiscrete has one for each entry.
            return np.concatenate([np.ravel(part) for part in parts]).astype(bool)
        if not isinstance(self.action_space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise TypeError(f"Only discrete actions have masks, but the action space is {self.action_space}.")
        choices = 2 if isinstance(self.action_space, spaces.MultiBinary) else 1
        return np.ones(choices * spaces.flatdim(self.action_space), bool)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _next_turn(self) -> _Step:
        """Play a turn-based game until the agent is to move, or is told that it is out."""
        game, truncated = self.game, False
        while game.agents:
            observation, reward, terminated, truncated, info = game.last()
            if game.agent_selection == self.agent:
                return observation, float(reward), bool(terminated), bool(truncated), info
            game.step(None if terminated or truncated else self._ask(observation, game.agent_selection, info))
        return self._last_seen(), 0.0, not truncated, bool(truncated), {}

    def _first_round(self) -> _Step:
        """Play a parallel game until the agent has joined it."""
        observation = self._observations[self.agent] if self.agent in self._observations else self._last_seen()
        turn, earned = (observation, 0.0, not self.game.agents, False, self._infos.get(self.agent, {})), 0.0
        while self.agent not in self.game.agents and not (turn[2] or turn[3]):
            turn = self._round({})
            earned += turn[1]
        return turn[0], earned, *turn[2:]

    def _round(self, own: dict[Any, Any]) -> _Step:
        """One step of a parallel game. `own` holds the agent's action, if it is playing."""
        game, agent = self.game, self.agent
        actions = {
            name: own[name] if name in own else self._ask(self._observations[name], name, self._infos.get(name, {}))
            for name in game.agents
        }
        self._observations, rewards, terminations, truncations, self._infos = game.step(actions)
        terminated, truncated = bool(terminations.get(agent)), bool(truncations.get(agent))
        if not (terminated or truncated) and agent not in game.agents and (own or not game.agents):
            truncated = not game.agents and any(truncations.values())  # It is out, though no flag of its own says so.
            terminated = not truncated
        observation = self._observations[agent] if agent in self._observations else self._last_seen()
        return observation, float(rewards.get(agent, 0)), terminated, truncated, self._infos.get(agent, {})

    def _ask(self, observation: Any, agent: Any, info: Any) -> Any:
        action = self._opponent(observation, agent, **({"info": info} if self._wants_info else {}))
        if action is None:
            raise TypeError(f"opponent must return an action, but it returned None for {agent!r}.")
        return action

    def _last_seen(self) -> Any:
        return create_zero_array(self.observation_space) if self._turn is None else self._turn[0]


def _has_mask(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("action_mask") is not None
