"""The loop under `evaluate` and `collect`: a fixed share of whole episodes from each env."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envkit.checks import switch, whole_number
from envkit.errors import EnvError
from envkit.introspection.monitors import Info
from envkit.introspection.screens import Camera
from envkit.rollout.drivers import Driver, GymnasiumDriver, Step
from envkit.rollout.policies import Policy, actor
from envkit.rollout.sb3_driver import SB3Driver, is_sb3
from envkit.rollout.scores import Scores
from envkit.spaces import row
from envkit.system.video import VideoFile, check_video_path

_MOST_EPISODES = 10**8
_RESTARTS_IN_A_ROW = 10


def drive(envs: Any) -> Driver:
    """Return the driver that fits `envs`."""
    if isinstance(envs, VectorEnv):
        return GymnasiumDriver(envs)
    if is_sb3(envs):
        return SB3Driver(envs)
    raise TypeError(
        f"envs must be a Gymnasium VectorEnv or a Stable-Baselines3 VecEnv, not {type(envs).__name__}. "
        "For a single env, use envkit.make_vec(id) in place of make_env(id)."
    )


@dataclass
class Episode:
    """One episode of one row. The lists stay empty unless steps are recorded.

    `steps` counts its env's steps, and `length` those in which its agent acted.
    """

    row: int = 0
    steps: int = 0
    length: int = 0
    raw_return: float = 0.0
    terminated: bool = False
    truncated: bool = False
    capped: bool = False
    info: dict[str, Any] = field(default_factory=dict)
    observations: list[Any] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class Player:
    """Plays `episodes` episodes, of which env `i` gives numbers `i`, `i + n`, `i + 2n` and so on.

    The shares are fixed beforehand because taking episodes as they finish favours the short ones. If an agent
    takes no part in its env's episode, that number is left out, and one more is played.

    Args:
        record: Keep every step. An episode is then what the agent sees as one, which may be a single life, since the
            steps that an env takes between two lives are hidden. Otherwise it is a whole game.
    """

    def __init__(self, policy: Policy, driver: Driver, episodes: int, max_episode_steps: int | None, record: bool):
        self._policy, self._driver, self._record = actor(policy, driver), driver, record
        self._episodes = whole_number("episodes", episodes, 1, _MOST_EPISODES)
        self._numbers = self._episodes  # How many are to be played, with those that are left out.
        self._cap = None if max_episode_steps is None else whole_number("max_episode_steps", max_episode_steps)
        self._scores = Scores(driver)
        self._finished: dict[int, Episode] = {}
        self._number = np.arange(driver.n)  # Of the episode that each env is playing.
        self._current = [Episode() for _ in range(driver.n)]
        self._score_of_past_lives = np.zeros(driver.n)
        self._restarts = np.zeros(driver.n, int)
        self._playing = np.zeros(driver.n, bool)
        self._film: _Film | None = None

    def play(
        self, seed: int | None, progress: bool | None, video: str | os.PathLike[str] | None = None
    ) -> list[Episode]:
        seed = None if seed is None else whole_number("seed", seed, minimum=0)
        hidden = None if progress is None else not switch("progress", progress)  # None: shown on a terminal.
        self._film = None if video is None else _Film(self._driver, video)
        try:
            self._play(seed, hidden)
        finally:
            if self._film is not None:
                self._film.stop(keep=False)
        return [self._finished[number] for number in sorted(self._finished)]

    def _play(self, seed: int | None, hidden: bool | None) -> None:
        from tqdm import tqdm  # Not at the top, where every worker would pay for it.

        with tqdm(total=self._episodes, unit="episode", leave=False, disable=hidden, miniters=0) as bar:
            # Not every vector env can reset one env alone, so a capped env waits for the next reset of them all.
            while len(self._finished) < self._episodes:
                observations = self._start(seed)
                seed = None
                while self._playing.any():
                    observations = self._step(observations)
                    bar.update(len(self._finished) - bar.n)

    def _start(self, seed: int | None) -> Any:
        self._playing = self._number < self._numbers
        self._forget_game(slice(None))
        return self._driver.start_games(seed)

    def _step(self, observations: Any) -> Any:
        driver = self._driver
        playing = np.flatnonzero(self._playing).tolist()
        if self._film is not None and driver.watch is None and driver.episode_start[0]:
            self._film.start()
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
            if i in step.late_reports:
                self._end_late(i, step.late_reports[i])
            if step.moved[i]:
                episode = self._current[i]
                episode.steps += 1
                episode.length += bool(step.acted[i])
                if self._record and step.acted[i]:
                    episode.observations.append(seen[i])
                    episode.actions.append(taken[i])
                    episode.rewards.append(float(step.rewards[i]))
                if i in step.endings:
                    self._end(i, step)
            if i in step.restarted and self._playing[i]:
                self._drop(i)
            if self._cap is not None and self._current[i].steps >= self._cap:
                episode = self._current[i]
                episode.truncated, episode.capped, episode.info = True, True, driver.info(i)
                self._finish(i, self._scores.so_far(i), row(driver.observation_space, step.observations, i))
                self._playing[i] = False
        return step.observations

    def _check(self, actions: Any) -> None:
        if self._driver.action_space.shape is not None and tuple(getattr(actions, "shape", ()))[:1] != (
            self._driver.n,
        ):
            raise ValueError(
                f"The policy must return one action for each of the {self._driver.n} envs, but it returned "
                f"{actions!r:.200}. With Stable-Baselines3, pass the model, or lambda obs: model.predict(obs)[0]."
            )

    def _end(self, index: int, step: Step) -> None:
        ending, episode = step.endings[index], self._current[index]
        episode.info = ending.info
        if ending.failed:
            self._drop(index)
        elif not self._scores.game_goes_on(index, ending, step.truncated[index], step.lives_before[index]):
            episode.terminated, episode.truncated = bool(step.terminated[index]), bool(step.truncated[index])
            self._finish_game(index, ending.report, ending.observation)
        elif self._record:
            episode.terminated = True
            score = self._scores.so_far(index)
            self._finish(index, score, ending.observation)
            self._score_of_past_lives[index] = score

    def _end_late(self, index: int, report: Info) -> None:
        """The game ended in the steps that a reset takes after a lost life. That life is recorded already."""
        if not self._record and self._current[index].length:
            self._finish_game(index, report, None)
        self._forget_game(index)

    def _finish_game(self, index: int, report: Info | None, observation: Any) -> None:
        if report is not None and not self._record:
            self._current[index].length = int(report["l"])
        self._finish(index, self._scores.final(index, report), observation)
        self._forget_game(index)

    def _forget_game(self, index: int | slice) -> None:
        self._scores.clear(index)
        self._score_of_past_lives[index] = 0

    def _drop(self, index: int) -> None:
        """Forget an episode that a failure cut short. The rebuilt env plays another in its place."""
        self._current[index] = Episode()
        self._forget_game(index)
        if index == 0 and self._film is not None:
            self._film.stop(keep=False)
        self._restarts[index] += 1
        if self._restarts[index] >= _RESTARTS_IN_A_ROW:
            raise EnvError(f"Env {index} was restarted {_RESTARTS_IN_A_ROW} times without finishing an episode.", index)

    def _finish(self, index: int, score: float, observation: Any) -> None:
        episode, self._current[index] = self._current[index], Episode()
        episode.raw_return = float(score - self._score_of_past_lives[index])
        if self._record:
            episode.observations.append(observation)
        if index == 0 and self._film is not None:
            self._film.stop(keep=True)
            self._film = None
        if episode.length or episode.capped or self._driver.agents is None:
            episode.row, self._finished[int(self._number[index])] = index, episode
        else:
            self._numbers += 1
        self._number[index] += self._driver.n
        self._playing[index] = self._number[index] < self._numbers
        self._restarts[index] = 0


class _Film:
    """The video of one episode of env 0."""

    def __init__(self, driver: Driver, path: str | os.PathLike[str]) -> None:
        check_video_path(path)
        self._driver, self._path, self._camera = driver, path, Camera(driver, 0)
        self._camera.check()
        self._video: VideoFile | None = None

    def start(self) -> None:
        video = self._video = VideoFile(self._path, self._camera.fps)
        self._driver.watch = lambda: video.add(self._camera.frame())
        self._driver.watch()

    def stop(self, keep: bool) -> None:
        video, self._video, self._driver.watch = self._video, None, None
        if video is not None and keep:
            video.close()
        elif video is not None:
            video.discard()
