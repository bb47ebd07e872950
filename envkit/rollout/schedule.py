"""Which episodes are played, and which env may play each."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

import numpy as np

from envkit.checks import whole_number
from envkit.make.recipe import Recipe
from envkit.outcomes import Stepper

Options = Mapping[str, Any] | Iterable[Mapping[str, Any] | None] | None
_MOST_EPISODES = 10**8


@dataclass
class Result:
    """What one row did in one episode or life. `steps` holds (observation, action, reward), if they are kept."""

    row: int
    earlier: float = 0.0  # The part of the game's score that the results of its earlier lives hold.
    info: Any = None  # That of the game's latest ending, if it has had one.
    raw_return: float = 0.0
    length: int = 0
    terminated: bool = False
    truncated: bool = False
    capped: bool = False
    last_observation: Any = None
    steps: list[tuple[Any, Any, float]] = field(default_factory=list)


@dataclass
class Episode:
    """The arguments of one reset, and what came of it: a result for each agent that acted, or for each life."""

    number: int
    seed: int | None
    options: Any
    results: list[Result] = field(default_factory=list)
    video: Path | None = None
    restarts: int = 0
    finished: bool = False


class Schedule:
    """Hands out episodes by number, and keeps their results in that order, so that short ones are not favoured.

    Attributes:
        fixed: Whether each episode has its own reset. Otherwise env `i` plays numbers `i`, `i + n` and so on.
        seed: What those resets' seeds come from, or else the seed of the first reset of all envs.
        total: How many episodes are listed, or else how many results are wanted. `progress` counts up to it.
    """

    def __init__(
        self, stepper: Stepper, episodes: int | None, seed: int | None, seeds: Iterable[int] | None, options: Options
    ) -> None:
        if seed is not None and seeds is not None:
            raise ValueError("Give seed or seeds, not both: the first stands for a list of the second.")
        if not stepper.is_envkit and (seeds is not None or options is not None):
            raise TypeError(
                f"seeds= and options= need envkit's vector envs, which can reset one env alone, not "
                f"{type(stepper.envs).__name__}. Build the envs with envkit.make_vec, and give them without an adapter."
            )
        self.seed = None if seed is None else whole_number("seed", seed, minimum=0)
        self._seeds = None if seeds is None else [whole_number("Each seed", s, 0) for s in _listed("seeds", seeds)]
        self._options = options if isinstance(options, Mapping | None) else _listed("options", options)
        lists = {k: len(v) for k, v in [("seeds", self._seeds), ("options", self._options)] if isinstance(v, list)}
        if "options" in lists and not all(isinstance(each, Mapping | None) for each in self._options or ()):
            raise TypeError(f"options must hold a dict or None for each episode, not {options!r:.80}.")
        counts = lists if episodes is None else {"episodes": episodes, **lists}
        self.total = whole_number("episodes", next(iter(counts.values()), 10), 1, _MOST_EPISODES)
        if any(count != self.total for count in counts.values()):
            raise ValueError(f"seeds and options need one entry for each episode, but the counts differ: {counts}.")
        self.fixed = stepper.is_envkit and any(each is not None for each in (seed, seeds, options))
        self._listed, self._rows, count = bool(lists), stepper.rows_per_env, stepper.n // stepper.rows_per_env
        self._lanes = _lanes(stepper.envs.unwrapped.env_fns) if self.fixed else [[i, count] for i in range(count)]
        self._episodes: dict[int, Episode] = {}
        self.progress = 0
        self._first_open = self._counted = 0  # The lowest unfinished number, and the results of those below it.

    @property
    def complete(self) -> bool:
        """Whether the first results are all there."""
        if self._listed:
            return self._first_open == self.total
        under_way = self._episodes.get(self._first_open)
        return self._counted + len(under_way.results if under_way else ()) >= self.total

    def take(self, env: int) -> Episode | None:
        """The next episode for `env`, or None if those under way may be enough."""
        number, stride = lane = self._lanes[env]
        if number >= (self.total if self._listed else self._first_open + (self.total - self._counted) / self._rows):
            return None
        lane[0] += stride
        seed = None if self._seeds is None else self._seeds[number]
        if self.fixed and self.seed is not None:
            # The key's second part keeps these seeds apart from those that a factory derives from the same number.
            seed = int(np.random.SeedSequence(self.seed, spawn_key=(number, 0)).generate_state(1)[0])
        options = self._options[number] if isinstance(self._options, list) else self._options
        return self._episodes.setdefault(number, Episode(number, seed, options))

    def finish(self, episode: Episode) -> None:
        """Note that `episode` has given all of its results."""
        episode.finished = True
        self.progress = min(self.total, self.progress + (1 if self._listed else len(episode.results)))
        while (first := self._episodes.get(self._first_open)) and first.finished:
            self._first_open, self._counted = self._first_open + 1, self._counted + len(first.results)

    def in_order(self) -> list[tuple[Episode, Result]]:
        """The results that were asked for."""
        found = [(episode, result) for _, episode in sorted(self._episodes.items()) for result in episode.results]
        return found if self._listed else found[: self.total]


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Set | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list with an entry for each episode, not {values!r:.80}.")
    if not (found := list(values)):
        raise ValueError(f"{name} is empty, so there is no episode to play.")
    return found


def _lanes(env_fns: Sequence[Any]) -> list[list[int]]:
    """Each env's next episode, and the stride to the one after. Envs that are built alike share one such list.

    Tasks take turns. So do a task's envs that were built differently, or those with short episodes would play most.
    """
    kinds = [
        (fn.task, _key((fn.kwargs, fn.wrappers, fn.reset_options))) if isinstance(fn, Recipe) else (0, _key(fn))
        for fn in env_fns
    ]
    tasks, lanes = sorted({task for task, _ in kinds}), dict[Any, list[int]]()
    for turn, task in enumerate(tasks):
        variants = dict.fromkeys(kind for kind in kinds if kind[0] == task)
        lanes |= {kind: [turn + i * len(tasks), len(variants) * len(tasks)] for i, kind in enumerate(variants)}
    return [lanes[kind] for kind in kinds]


def _key(value: Any, depth: int = 5) -> Hashable:
    """Equal only for values that are surely alike. Others that are alike just cost some waiting."""
    if isinstance(value, int | float | str | None):
        return repr(value)
    parts = list(value.items()) if type(value) is dict else value
    if type(value) is partial:
        parts = value.func, value.args, value.keywords
    elif type(value) is FunctionType:
        filled = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, *filled
    return tuple(_key(part, depth - 1) for part in parts) if depth and type(parts) in (list, tuple) else id(value)
