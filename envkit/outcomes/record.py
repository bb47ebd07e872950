"""The record of one step or reset, and how it is read from the values that a Gymnasium vector env returns."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import NormalizeReward

from envkit.infos import info_row
from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import sub_envs
from envkit.outcomes import games
from envkit.outcomes.scoring import ENVKIT, Info, Scoring, scoring
from envkit.spaces import any_true, detached, row

Infos = dict[str, Any]
FINAL_KEYS = ("final_obs", "final_info")


class Moves(NamedTuple):
    """What a call asked of each row, which the values that it returns do not say. `Outcome` describes the masks."""

    moved: np.ndarray
    reset: np.ndarray
    acted: np.ndarray
    restarted: np.ndarray
    failed: np.ndarray

    @staticmethod
    @lru_cache(maxsize=16)
    def everyone(n: int) -> "Moves":
        """A plain step of `n` rows."""
        yes, no = np.ones(n, bool), np.zeros(n, bool)
        yes.flags.writeable = no.flags.writeable = False
        return Moves(yes, no, yes, no, no)


class Outcome:
    """What one step or reset did to each row of a vector env. Read it before the next step, and change no array.

    Attributes:
        result: The two or five values as they were returned. The first is `observations`, and the last `infos`.
        rewards: As an array, and so are `terminated` and `truncated`. A reset gives zeros.
        is_step: False for a reset.
        moved: The rows that made a step. Not those that a mask held still, or that spent it on an autoreset.
        acted: Those of them whose agent was present.
        ended: Those of them whose episode ended. `ended_rows` lists them.
        reset: The rows that the call only reset.
        began: The rows whose observation is the first of an episode. In same-step mode, those that ended too.
        hides_last: Whether there are such rows, whose last observations and infos stand apart.
        restarted: The rows that are their env's first result since it was rebuilt.
        failed: Those of them that stand in for a step that crashed: the last good observation, truncated, paying 0.
    """

    def __init__(self, decoder: "Decoder", result: tuple[Any, ...], moves: Moves) -> None:
        self._decoder, self.result = decoder, result
        self.moved, self.reset, self.acted, self.restarted, self.failed = moves
        self.observations, self.infos, self.is_step = result[0], result[-1], len(result) == 5
        columns: Any = result[1:4] if self.is_step else (np.zeros(len(self.moved)), self.moved, self.moved)
        if type(columns[1]) is not np.ndarray:
            columns = [np.asarray(detached(column)) for column in columns]
        self.rewards, self.terminated, self.truncated = columns
        self.ended: np.ndarray = np.logical_or(self.terminated, self.truncated)
        self.ended_rows: list[int] = self.ended.nonzero()[0].tolist()
        self.hides_last = bool(self.ended_rows) and decoder.mode is AutoresetMode.SAME_STEP
        self.skipped = FINAL_KEYS if self.hides_last else ()  # The keys of the infos that are no env's own.
        self.began: np.ndarray = self.reset | self.ended if self.hides_last else self.reset

    @cached_property
    def last_observations(self) -> dict[int, Any]:
        """The last observation of each row that ended."""
        batch = self.result[-1]["final_obs"] if self.hides_last else self.result[0]  # ALE's are a whole batch.
        if self.hides_last and (isinstance(batch, list) or getattr(batch, "dtype", None) == np.object_):
            return {index: batch[index] for index in self.ended_rows}
        return {index: row(self._decoder.observation_space, batch, index) for index in self.ended_rows}

    @property
    def hidden_observations(self) -> dict[int, Any]:
        """The last observations that are not in the batch, because their rows have begun again."""
        return self.last_observations if self.hides_last else {}

    @cached_property
    def last_infos(self) -> dict[int, Infos]:
        """The last info of each row that ended."""
        return {index: self.last_info(index) for index in self.ended_rows}

    @cached_property
    def reports(self) -> dict[int, Info]:
        """A monitor's report for each row whose game finished, in its step or in the steps that a reset takes."""
        found = {}
        for index in (self.ended | self.reset if "episode" in self.infos else self.ended).nonzero()[0].tolist():
            info = self.info(index) if "episode" in self.infos else {}
            if (report := self._decoder.scoring[index].report(info, self.last_infos.get(index))) is not None:
                found[index] = report
        return found

    @cached_property
    def goes_on(self) -> set[int]:
        """The rows that ended with the loss of a life, while the game goes on."""
        return {i for i in self.ended_rows if not self.truncated[i] and i not in self.reports and self._lost_life(i)}

    @property
    def scores(self) -> dict[int, tuple[float, int]]:
        """The raw score and the length in each report, unless its monitor saw only normalised rewards."""
        scoring = self._decoder.scoring if self.reports else []
        return {i: (float(report["r"]), int(report["l"])) for i, report in self.reports.items() if scoring[i].raw}

    @cached_property
    def raw_rewards(self) -> np.ndarray:
        """The rewards before vector wrappers normalised or rounded them."""
        envs = self._decoder.envs
        if self._decoder.is_envpool and "reward" in self.infos:  # Its Atari games' unclipped ones.
            return np.array(self.infos["reward"], float)
        if not any_true(self.moved):
            return np.zeros(len(self.moved))
        rewards = getattr(envs, "exact_rewards", self.rewards)
        for layer in layers(envs):
            if getattr(layer, "raw_rewards", None) is not None:
                rewards = layer.raw_rewards
            elif isinstance(layer, NormalizeReward):
                rewards = rewards * np.sqrt(layer.return_rms.var + layer.epsilon)
        return np.array(rewards, float)

    def info(self, index: int) -> Infos:
        """The info that came with one row's observation."""
        infos = self.infos
        return dict(infos[index]) if isinstance(infos, list) else info_row(infos, index, "", self.skipped)

    def last_info(self, index: int, as_python: str = "") -> Infos:
        """A new dict of the last info of a row that ended. `as_python` is as for `info_row`."""
        infos = self.result[-1]
        if not (self.hides_last and "_final_obs" in infos):  # ALE has only one info.
            return info_row(infos, index, as_python, self.skipped)
        finals = infos.get("final_info", {})
        return dict(finals[index]) if isinstance(finals, list) else info_row(finals, index, as_python)

    def changed(self, observations: Any, hidden_observations: dict[int, Any]) -> tuple[Any, ...]:
        """The `result` with other observations, in the batch and in place of the hidden ones."""
        infos = self.infos
        if self.hides_last:
            lasts = np.fromiter(map(hidden_observations.get, range(len(self.ended))), object)
            infos = {**infos, "final_obs": lasts, "_final_obs": self.ended.copy()}
        return observations, *self.result[1:-1], infos

    def _lost_life(self, index: int) -> bool:
        """The lack of a report is not enough: after an ending from outside the monitor, a new game follows."""
        decoder, info = self._decoder, self.last_infos[index]
        how, lives = decoder.scoring[index], info.get("lives")
        if decoder.is_envpool and "terminated" in info:
            return bool(lives and not info["terminated"])
        if not (how.monitor and how.resumes):
            return False
        if not how.always_resumes:
            return decoder.inside.get_attr(games.RESUMED if self.hides_last else games.HAS_LIVES, [index])[0]
        if how.monitor == ENVKIT and lives is None:
            return decoder.inside.get_attr("_game_goes_on", [index])[0]
        return isinstance(lives, Real) and float(lives) > 0


class Decoder:
    """What is known about the vector env `envs`, to make an `Outcome` of the values that it returns.

    `inside` has envkit's `call` and `apply`, which raise NotImplementedError where they cannot reach an env.
    """

    def __init__(self, envs: Any) -> None:
        self.envs, self.n, self.inside = envs, int(envs.num_envs), sub_envs(envs)
        self._mode, self.is_envpool = _autoreset_mode(envs), hasattr(envs.unwrapped, "all_env_ids")
        prefix = "single_" if isinstance(envs, VectorEnv) else ""  # Stable-Baselines3's spaces are one env's.
        self.observation_space: Space[Any] = getattr(envs, f"{prefix}observation_space")
        self.action_space: Space[Any] = getattr(envs, f"{prefix}action_space")
        # The outermost layer that says itself what each call did, as envkit's envs and wrappers do.
        self._direct = next((layer for layer in layers(envs) if hasattr(type(layer), "latest_moves")), None)

    @property
    def mode(self) -> AutoresetMode:
        """The autoreset mode. That of envkit's envs can change."""
        return self._mode if self._direct is None else self._direct.autoreset_mode

    @cached_property
    def scoring(self) -> list[Scoring]:
        """How each row is scored."""
        return scoring(self.envs)

    def moves(self, waiting: np.ndarray, reset: np.ndarray | None = None) -> Moves:
        """The moves of the call that has just returned: a reset of the rows `reset`, or else a step.

        `waiting` marks the rows that had ended and not begun.
        """
        moves = Moves.everyone(self.n) if self._direct is None else self._direct.latest_moves()
        if reset is not None:
            nobody = np.zeros(self.n, bool)
            return Moves(nobody, reset, nobody, moves.restarted, nobody)
        if self._direct is None and self._mode is AutoresetMode.NEXT_STEP:
            return Moves(~waiting, waiting, ~waiting, moves.restarted, moves.failed)
        return moves


def _autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    # Attributes come first: ALE writes its mode into a metadata dict that all vector envs of the process share.
    for layer in layers(envs):
        if hasattr(layer, "autoreset_mode"):
            return AutoresetMode(layer.autoreset_mode)
    own = {} if envs.metadata is VectorEnv.metadata else envs.metadata or {}
    return AutoresetMode(own.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def merged_infos(old: Any, new: Any, rows: np.ndarray) -> Any:
    """Return batched infos, or one column of them, with `rows` from `new` and the others from `old`."""
    if isinstance(old, Mapping | None) and isinstance(new, Mapping | None):
        old, new = old or {}, new or {}
        return {key: merged_infos(old.get(key), new.get(key), rows) for key in {**old, **new}}
    if not (isinstance(old, np.ndarray | None) and isinstance(new, np.ndarray | None)):
        return old if new is None else new
    if old is None or new is None:
        known: Any = new if old is None else old
        blank = np.full_like(known, None if known.dtype == object else 0)
        old, new = (blank, known) if old is None else (known, blank)
    if old.shape == new.shape:
        return np.where(rows.reshape(-1, *[1] * (new.ndim - 1)), new, old)
    merged = np.empty(len(rows), object)
    for index, fresh in enumerate(rows.tolist()):
        merged[index] = (new if fresh else old)[index]
    return merged
