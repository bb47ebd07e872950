"""What the vector adapters share: each env's own action and result, whatever the autoreset mode."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import index as as_index
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.infos import NUMBERS, info_rows
from envkit.introspection.layers import layers
from envkit.outcomes import Outcome, Stepper, merged_infos
from envkit.outcomes.record import Infos
from envkit.outcomes.scoring import is_report
from envkit.spaces import batch_of


class Source(Stepper):
    """Steps the vector env under the adapter called `adapter`."""

    _for_trainer = True

    def __init__(self, envs: VectorEnv, adapter: str) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"{adapter} takes a gymnasium.vector.VectorEnv, not {type(envs).__name__}. "
                "Build one with envkit.make_vec."
            )
        super().__init__(envs)
        if self.mode is not AutoresetMode.SAME_STEP and not self.can_reset_some:
            raise ValueError(
                f"{adapter} cannot use {type(envs.unwrapped).__name__} in {self.mode.name} autoreset mode: the "
                "trainer would store resets as transitions. Build it in same-step mode, or use envkit.make_vec."
            )

    def reset_ended(self, outcome: Outcome) -> None:
        """Reset the rows of a step that ended and have not begun, and add that to `outcome`."""
        if outcome.ended_rows and not outcome.hides_last:
            _ = outcome.last_observations, outcome.raw_rewards  # They are kept, before their sources are replaced.
            reset = self._reset(None, None, outcome.ended)
            outcome.observations = reset.observations
            outcome.infos = merged_infos(outcome.infos, reset.infos, outcome.ended)
            outcome.began, outcome.restarted = outcome.began | reset.began, outcome.restarted | reset.restarted

    def infos_by_row(self, outcome: Outcome) -> tuple[list[Infos], dict[int, Infos]]:
        """Each row's info from the step itself, and the info of the reset for each row that has begun again."""
        rows, resets = info_rows(outcome.infos, self.n, outcome.skipped), {}
        for i in outcome.ended_rows:
            if outcome.began[i]:
                reset, last = resets[i], rows[i] = rows[i], outcome.last_info(i, NUMBERS)
                if "restarted" in reset and outcome.restarted[i]:
                    last["restarted"] = reset.pop("restarted")
                # Vector monitors report beside the reset's info, and an Atari game can end during a reset.
                how = self.scoring[i]
                if "episode" in reset and is_report(reset["episode"]) and (how.vector_monitor or how.reports_in_resets):
                    last["episode"] = how.report(reset, last) or reset["episode"]
                    del reset["episode"]
        return rows, resets

    def batch_actions(self, actions: Any) -> Any:
        """Turn one action for each env into Gymnasium's batch, which has a column for each part of the space."""
        if not isinstance(actions, (list, tuple, np.ndarray)) or len(actions) != self.n:
            raise ValueError(f"actions must be a list of {self.n} actions, one for each env, not {actions!r:.80}.")
        return batch_of(self.action_space, actions, "actions")  # type: ignore[arg-type]

    def indices(self, chosen: int | Iterable[int] | None) -> list[int]:
        """Turn None, one index or several, as trainers spell them, into a list. Negative ones count from the end."""
        everyone = range(self.n)
        if chosen is None:
            return list(everyone)
        try:
            return [everyone[as_index(i)] for i in (chosen if np.iterable(chosen) else [chosen])]  # type: ignore[arg-type]
        except (IndexError, TypeError):
            raise IndexError(f"Env indices must be integers below {self.n}, not {chosen!r}.") from None

    def ask(self, question: Callable[..., Iterable[Any]], rows: list[int]) -> list[Any]:
        """Return `question(indices=...)`'s answer for each row. An env with several agents is asked only once."""
        agents = self.rows_per_env
        envs = list(dict.fromkeys(i // agents for i in rows))
        answers = dict(zip(envs, question(indices=envs), strict=True))
        return [answers[i // agents] for i in rows]

    def get(self, name: str, rows: list[int]) -> list[Any]:
        """Return an attribute of each chosen env."""
        if not self.have(name, [i // self.rows_per_env for i in rows]):  # Trainers catch this error.
            raise AttributeError(f"Not every one of the envs {rows} has an attribute {name!r}.")
        return self.ask(partial(self.inside.get_attr, name), rows)

    def write(self, name: str, value: Any, rows: list[int]) -> None:
        """Give every chosen env the same value, even if it is a list."""
        envs = sorted({i // self.rows_per_env for i in rows})
        self.inside.set_attr(name, [value] * len(envs), envs)


class ManualSource(Source):
    """For trainers that choose which envs step, and reset them themselves.

    In same-step mode an env has begun again by then. Its first observation is kept back for that reset, so that no
    episode, and no Atari life, is skipped. `observations` is the latest batch.
    """

    def __init__(self, envs: VectorEnv, adapter: str) -> None:
        super().__init__(envs, adapter)
        self.observations: Any = None
        self._ended, self._kept_back = np.zeros((2, self.n), bool)

    def start(self, mask: np.ndarray, seeds: Any = None, options: Any = None) -> list[Outcome]:
        """Begin an episode in the rows of `mask`. Returns the outcomes of the resets that this took."""
        resets = []
        if self.observations is None and not mask.all():  # The first reset must be of every env.
            resets, self._kept_back = [self.reset()], np.ones(self.n, bool)
        needed = mask & ~self._kept_back if seeds is None and not options else mask
        if needed.any():
            resets.append(self.reset(seeds, options, needed if self.can_reset_some else mask))
        if resets:
            self.observations = resets[-1].observations
        self._ended, self._kept_back = self._ended & ~mask, self._kept_back & ~mask
        return resets

    def advance(self, actions: Any, mask: np.ndarray) -> Outcome:
        """Step the rows of `mask`, and no others."""
        if ended := np.flatnonzero(mask & self._ended).tolist():
            raise RuntimeError(f"The episodes of envs {ended} have ended. Call reset() for them first.")
        if not (self.can_hold or mask.all()):
            raise NotImplementedError(f"{type(self.envs).__name__} cannot step only some envs. Use envkit.make_vec.")
        outcome = self.step(actions, mask)
        self.observations = outcome.observations
        self._ended, self._kept_back = self._ended | outcome.ended, self._kept_back | outcome.began
        return outcome


def is_wrapped(module: str, name: str, env: Any) -> bool:
    """Whether a wrapper of `env` is of the named class. By name, so that workers need not import a trainer."""
    kinds = (kind for layer in layers(env)[:-1] for kind in type(layer).__mro__)
    return any((kind.__module__, kind.__name__) == (module, name) for kind in kinds)
