"""The loop under `evaluate` and `collect`."""

import sys
import warnings
from contextlib import closing, nullcontext
from numbers import Real
from typing import Any

import numpy as np

from envkit.checks import switch, whole_number
from envkit.errors import EnvError
from envkit.outcomes import Outcome, Stepper
from envkit.preprocessing.freezing import frozen, untrained
from envkit.rollout.policies import Actor, Policy
from envkit.rollout.schedule import Episode, Result, Schedule
from envkit.rollout.videos import Videos
from envkit.spaces import row as row_of

_RESTARTS_IN_A_ROW = 10


class Player:
    """Plays a schedule. Each env is playing an episode, or holds one that waits for its reset, or has none.

    With `keep_steps` a result is what the agent sees as an episode, which may be one life, since the steps that an env
    takes between two lives are hidden. Otherwise it is a whole game.
    """

    def __init__(
        self, policy: Policy, stepper: Stepper, schedule: Schedule, cap: int | None, videos: Videos, keep_steps: bool
    ) -> None:
        if untrained(stepper.envs):
            raise ValueError(
                "These envs normalise by statistics that have seen nothing, so a trained policy would get wrong "
                "inputs. Build them without normalising, and wrap them in VecNormalize.shared(training_envs, envs) "
                "or VecNormalize.load(path, envs). The wrapper Normalize has the same two methods."
            )
        self._actor, self._stepper, self._schedule, self._videos = Actor(policy, stepper), stepper, schedule, videos
        self._cap = sys.maxsize if cap is None else whole_number("max_episode_steps", cap)
        self._keep_steps, self._width = keep_steps, stepper.rows_per_env
        # Otherwise an env that needs a reset of its own waits until all can be reset.
        self._resets_singly = schedule.fixed and stepper.can_hold
        self._episodes: dict[int, Episode] = {}
        self._playing, self._moves = np.zeros(stepper.n, bool), np.zeros(stepper.n, int)
        self._current = [Result(row) for row in range(stepper.n)]
        self._restart_counts: tuple[int, ...] = ()  # As they were before the latest step.

    def play(self, progress: bool | None) -> list[tuple[Episode, Result]]:
        """Return the schedule's results, played with frozen normalisers."""
        from tqdm import tqdm  # Not at the top, where every worker would pay for it.

        hidden = None if progress is None else not switch("progress", progress)  # None: shown on a terminal.
        schedule, envs = self._schedule, self._stepper.envs
        # An autoreset would be wasted, and would lack the episode's options.
        manual = envs.unwrapped.manual_resets() if self._resets_singly else nullcontext()
        bar = tqdm(total=schedule.total, unit="episode", leave=False, disable=hidden, miniters=0)
        with bar, manual, frozen(envs, raw_rewards=not self._keep_steps), closing(self._videos):
            while not schedule.complete:
                self._start_episodes()
                self._step()
                bar.update(schedule.progress - bar.n)
        return schedule.in_order()

    def _start_episodes(self) -> None:
        """Reset the free envs to the next episodes."""
        stepper, width, schedule = self._stepper, self._width, self._schedule
        while not (all if self._resets_singly else any)(playing := self._playing[::width].tolist()):
            if not (free := [env for env, busy in enumerate(playing) if not busy and self._assign(env)]):
                return
            mask, begun = np.zeros(stepper.n, bool), self._actor.observations is not None
            mask.reshape(-1, width)[free] = True
            if schedule.fixed:  # A spare env, if it is reset, may need options too.
                due = [self._episodes.get(row // width, self._episodes[free[0]]) for row in range(stepper.n)]
                seeds, options = [each.seed for each in due], [each.options for each in due]
                outcome = stepper.reset(seeds, options, mask if self._resets_singly and begun else None, new_games=True)
            else:
                outcome = stepper.reset(None if begun else schedule.seed, new_games=True)
            self._actor.see(outcome)
            self._playing[mask], self._moves[mask] = True, 0
            for env in free:
                self._forget_game(env)
                if schedule.fixed and outcome.restarted[env * width]:  # Its seed may be the restart's.
                    self._drop(env)

    def _step(self) -> None:
        """Step the envs that are playing, and take in what they finish."""
        stepper, actor, playing = self._stepper, self._actor, self._playing
        kept = playing.nonzero()[0].tolist() if self._keep_steps else []
        # Copies come first: the policy and the envs may both write over these arrays.
        seen = [row_of(stepper.observation_space, actor.observations, row) for row in kept]
        actions = actor.act()
        taken = [row_of(stepper.action_space, actions, row) for row in kept]
        self._videos.before_step(self._episodes, playing, actor.episode_start)
        self._restart_counts = getattr(stepper.inside, "restart_counts", ())
        outcome = stepper.step(actions, playing)
        self._videos.after_step(outcome)
        self._moves += outcome.moved
        columns = outcome.moved.tolist(), outcome.acted.tolist(), outcome.raw_rewards.tolist()
        for result, moved, acted, reward in zip(self._current, *columns, strict=True):
            if moved:
                result.raw_return += reward
                result.length += acted
        for row, observation, action in zip(kept, seen, taken, strict=True):
            if outcome.acted[row]:
                self._current[row].steps.append((observation, action, float(outcome.rewards[row])))
        self._take(outcome)
        if outcome.ended_rows and (self._resets_singly or stepper.needs_resets):
            ended = outcome.ended & playing if self._resets_singly else outcome.ended
            if ended.any():
                self._take(stepper.reset(mask=ended))

    def _take(self, outcome: Outcome) -> None:
        self._actor.see(outcome)
        events = outcome.ended | outcome.reset | outcome.restarted | (self._moves >= self._cap)
        for env in (events & self._playing)[:: self._width].nonzero()[0].tolist():
            row = env * self._width
            if outcome.ended[row] and not outcome.failed[row]:
                self._end(env, outcome)
            elif outcome.reset[row] and row in outcome.reports:
                self._end_inside_reset(env, outcome)
            if self._playing[row] and outcome.restarted[row]:
                self._drop(env)
            if self._playing[row] and self._moves[row] >= self._cap:
                self._stop(env, outcome)

    def _end(self, env: int, outcome: Outcome) -> None:
        goes_on = self._width == 1 and env in outcome.goes_on
        if goes_on and not self._keep_steps:
            self._current[env].info = outcome.last_infos[env]
            return
        for result in self._current[self._rows(env)]:
            row = result.row
            result.terminated, result.truncated = bool(outcome.terminated[row]), bool(outcome.truncated[row])
            result.last_observation = outcome.last_observations[row] if self._keep_steps else None
            self._add(result, self._so_far(row) if goes_on else self._final(row, outcome), outcome.last_infos[row])
        if not goes_on:
            self._forget_game(env)
            self._finish(env)
        elif self._was_rebuilt(env):
            self._drop(env)
        elif not self._schedule.fixed:  # A seed stands for a whole game. Without one, each life counts.
            self._finish(env)

    def _end_inside_reset(self, env: int, outcome: Outcome) -> None:
        """The game ended in the steps that a reset takes after a lost life."""
        result = self._current[env * self._width]
        if result.info is not None and not self._keep_steps:
            self._add(result, self._final(env, outcome), result.info)
            self._finish(env)
        elif result.info is not None and self._schedule.fixed:
            self._episodes[env].results[-1].raw_return += self._final(env, outcome)[0] - result.earlier
            self._finish(env)
        self._forget_game(env)

    def _stop(self, env: int, outcome: Outcome) -> None:
        """End an episode that has reached the cap."""
        for result in self._current[self._rows(env)]:
            result.truncated = result.capped = True
            if self._keep_steps:
                result.last_observation = row_of(self._stepper.observation_space, outcome.observations, result.row)
            self._add(result, self._so_far(result.row), outcome.info(result.row))
        if self._was_rebuilt(env):
            self._drop(env)
        else:
            self._finish(env, plays_on=False)

    def _add(self, result: Result, totals: tuple[float, int], info: dict[str, Any]) -> None:
        row, (score, length) = result.row, totals
        # Not an agent that sat a whole episode out, nor a life that the cap ended before its first step.
        if result.length or (result.capped and self._width > 1):
            result.raw_return, result.length, result.info = score - result.earlier, length, info
            self._episodes[row // self._width].results.append(result)
        self._current[row] = Result(row, earlier=score, info=info)

    def _finish(self, env: int, plays_on: bool = True) -> None:
        """Close the episode. Unless episodes are fixed, the next starts from the env's own autoreset."""
        episode, rows = self._episodes.pop(env), self._rows(env)
        self._videos.finish(env, episode)
        self._schedule.finish(episode)
        self._playing[rows], self._moves[rows] = plays_on and not self._schedule.fixed and self._assign(env), 0

    def _drop(self, env: int) -> None:
        """Forget an episode that a failure cut short. The rebuilt env plays it again."""
        episode, rows = self._episodes[env], self._rows(env)
        self._videos.stop(env, keep=False)
        self._forget_game(env)
        self._playing[rows], self._moves[rows] = not self._schedule.fixed, 0
        episode.results, episode.restarts = [], episode.restarts + 1
        if episode.restarts >= _RESTARTS_IN_A_ROW:
            raise EnvError(f"Env {env} was restarted {_RESTARTS_IN_A_ROW} times without finishing an episode.", env)

    def _was_rebuilt(self, env: int) -> bool:
        """Whether the env was restarted since the step began, so that its monitor no longer knows the game."""
        return bool(self._restart_counts) and self._restart_counts[env] != self._stepper.inside.restart_counts[env]

    def _assign(self, env: int) -> bool:
        if env not in self._episodes and (episode := self._schedule.take(env)) is not None:
            self._episodes[env] = episode
        return env in self._episodes

    def _forget_game(self, env: int) -> None:
        self._current[self._rows(env)] = [Result(each.row) for each in self._current[self._rows(env)]]

    def _rows(self, env: int) -> slice:
        return slice(env * self._width, (env + 1) * self._width)

    def _so_far(self, row: int) -> tuple[float, int]:
        """The raw score and the length of a game that is still going on. A monitor sees rewards before any clipping."""
        (score, length), own = self._stepper.so_far(row), self._current[row]
        return own.earlier + own.raw_return if score is None else score, length or own.length

    def _final(self, row: int, outcome: Outcome) -> tuple[float, int]:
        """The same for one that has ended."""
        if (reported := outcome.scores.get(row)) is not None:
            return reported
        has_monitor, lives = self._stepper.scoring[row].monitor, outcome.last_infos.get(row, {}).get("lives")
        if has_monitor and self._stepper.agents is None and row not in outcome.reports:
            if not outcome.began[row]:
                return self._so_far(row)
            warnings.warn(
                "A wrapper outside the monitor ended an episode or replaced its report, so the score is the sum of the "
                "agent's rewards, which may be clipped or shaped. Put the monitor outside that wrapper.",
                stacklevel=2,
            )
        elif not has_monitor and not outcome.truncated[row] and isinstance(lives, Real) and float(lives) > 0:
            warnings.warn(
                "An episode ended with lives left and no monitor reports whole games, so the scores may be "
                "per life and clipped. Build the envs with envkit.make_vec and leave monitor=True.",
                stacklevel=2,
            )
        return (own := self._current[row]).earlier + own.raw_return, own.length
