"""The loop under `evaluate` and `collect`: a fixed share of whole episodes from each env."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from envkit.checks import whole_number
from envkit.errors import EnvError
from envkit.rollout.drivers import Driver, Step
from envkit.rollout.scores import Scores, reports
from envkit.spaces import row

Policy = Callable[[Any], Any]

_RESTARTS_IN_A_ROW = 10


@dataclass
class Episode:
    """One episode of one env. The lists stay empty unless steps are recorded."""

    length: int = 0
    raw_return: float = 0.0
    terminated: bool = False
    truncated: bool = False
    capped: bool = False
    observations: list[Any] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class Player:
    """Plays `episodes` episodes, of which env `i` gives numbers `i`, `i + n`, `i + 2n` and so on.

    The shares are fixed beforehand because taking episodes as they finish favours the short ones.

    Args:
        record: Keep every step. An episode is then what the agent sees as one, which may be a single life, since the
            steps that an env takes between two lives are hidden. Otherwise it is a whole game.
    """

    def __init__(self, policy: Policy, driver: Driver, episodes: int, max_episode_steps: int | None, record: bool):
        if not callable(policy):
            raise TypeError(
                f"policy must be a function from a batch of observations to a batch of actions, not {policy!r}."
            )
        self._policy, self._driver, self._record = policy, driver, record
        self._episodes = whole_number("episodes", episodes)
        self._cap = None if max_episode_steps is None else whole_number("max_episode_steps", max_episode_steps)
        self._scores = Scores(driver)
        self._finished: dict[int, Episode] = {}
        self._number = np.arange(driver.n)  # Of the episode that each env is playing.
        self._current = [Episode() for _ in range(driver.n)]
        self._score_of_past_lives = np.zeros(driver.n)
        self._restarts = np.zeros(driver.n, int)
        self._playing = np.zeros(driver.n, bool)

    def play(self, seed: int | None, progress: bool | None) -> list[Episode]:
        seed = None if seed is None else whole_number("seed", seed, minimum=0)
        hidden = None if progress is None else not progress  # None leaves it to tqdm: shown on a terminal.
        with tqdm(total=self._episodes, unit="episode", leave=False, disable=hidden, miniters=0) as bar:
            # Not every vector env can reset one env alone, so a capped env waits for the next reset of them all.
            while len(self._finished) < self._episodes:
                observations = self._start(seed)
                seed = None
                while self._playing.any():
                    observations = self._step(observations)
                    bar.update(len(self._finished) - bar.n)
        return [self._finished[number] for number in range(self._episodes)]

    def _start(self, seed: int | None) -> Any:
        self._playing = self._number < self._episodes
        self._forget_game(slice(None))
        return self._driver.start_games(seed)

    def _step(self, observations: Any) -> Any:
        driver = self._driver
        playing = np.flatnonzero(self._playing).tolist()
        # Copies come first: the policy and the envs may both write over these arrays.
        seen = {i: row(driver.observation_space, observations, i) for i in playing if self._record}
        actions = self._policy(observations)
        if isinstance(actions, list) and driver.action_space.shape is not None:
            actions = np.asarray(actions)
        self._check(actions)
        taken = {i: row(driver.action_space, actions, i) for i in playing if self._record}

        step = driver.step(actions, self._playing)
        self._scores.add(step.unscaled_rewards, step.moved)
        for i in playing:
            if reports(step.reset_infos.get(i, {})):
                self._end_late(i, step.reset_infos[i])
            if not step.moved[i]:
                continue
            episode = self._current[i]
            episode.length += 1
            if self._record:
                episode.observations.append(seen[i])
                episode.actions.append(taken[i])
                episode.rewards.append(float(step.rewards[i]))
            if i in step.endings:
                self._end(i, step)
            if self._cap is not None and self._current[i].length >= self._cap:
                episode.truncated = episode.capped = True
                self._finish(i, self._scores.so_far(i), row(driver.observation_space, step.observations, i))
                self._playing[i] = False
        return step.observations

    def _check(self, actions: Any) -> None:
        if self._driver.action_space.shape is not None and tuple(getattr(actions, "shape", ()))[:1] != (
            self._driver.n,
        ):
            raise ValueError(
                f"The policy must return one action for each of the {self._driver.n} envs, but it returned "
                f"{actions!r:.200}. With Stable-Baselines3, pass lambda obs: model.predict(obs)[0]."
            )

    def _end(self, index: int, step: Step) -> None:
        observation, info = step.endings[index]
        episode = self._current[index]
        if info.get("restarted"):
            self._drop(index)
        elif self._scores.game_goes_on(info, step.truncated[index], step.lives_before[index]):
            if self._record:
                episode.terminated = True
                score = self._scores.so_far(index)
                self._finish(index, score, observation)
                self._score_of_past_lives[index] = score
            return
        else:
            episode.terminated, episode.truncated = bool(step.terminated[index]), bool(step.truncated[index])
            self._finish_game(index, info, observation)
        self._forget_game(index)

    def _end_late(self, index: int, info: dict[str, Any]) -> None:
        """The game ended in the steps that a reset takes after a lost life. That life is recorded already."""
        if not self._record and self._current[index].length:
            self._finish_game(index, info, None)
        self._forget_game(index)

    def _finish_game(self, index: int, info: dict[str, Any], observation: Any) -> None:
        if reports(info) and not self._record:
            self._current[index].length = int(info["episode"]["l"])
        self._finish(index, self._scores.final(index, info), observation)

    def _forget_game(self, index: int | slice) -> None:
        self._scores.clear(index)
        self._score_of_past_lives[index] = 0

    def _drop(self, index: int) -> None:
        """Forget an episode that a failure cut short. The rebuilt env plays another in its place."""
        self._current[index] = Episode()
        self._restarts[index] += 1
        if self._restarts[index] >= _RESTARTS_IN_A_ROW:
            raise EnvError(f"Env {index} was restarted {_RESTARTS_IN_A_ROW} times without finishing an episode.", index)

    def _finish(self, index: int, score: float, observation: Any) -> None:
        episode, self._current[index] = self._current[index], Episode()
        episode.raw_return = float(score - self._score_of_past_lives[index])
        if self._record:
            episode.observations.append(observation)
        self._finished[int(self._number[index])] = episode
        self._number[index] += self._driver.n
        self._playing[index] = self._number[index] < self._episodes
        self._restarts[index] = 0
