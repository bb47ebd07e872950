"""Telling a lost life from the end of a game."""

from numbers import Real
from typing import Any

import numpy as np

from envkit.outcomes.record import Decoder, Outcome
from envkit.outcomes.scoring import ENVKIT


class Lives:
    """Follows `info["lives"]`, and fills in the `goes_on` of each outcome that it is shown.

    An ending with no report is not enough to go by. If a wrapper outside the monitor caused it, a new game follows, and
    waiting for the old one's report would last for ever.

    Attributes:
        left: Each row's latest `info["lives"]`. Infinite if it has given none.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.left = decoder, np.full(decoder.n, np.inf)
        self._any = decoder.is_envpool or any(each.monitor and each.resumes for each in decoder.scoring)

    def note(self, outcome: Outcome) -> Outcome:
        """Take in the latest step or reset, and return it."""
        if not self._any:
            return outcome
        unreported = (i for i in outcome.ended_rows if not outcome.truncated[i] and i not in outcome.reports)
        outcome.goes_on = frozenset(i for i in unreported if self._lost_one(i, outcome.last_infos[i]))
        infos: Any = outcome.infos
        if isinstance(infos, list):  # Stable-Baselines3's.
            self.left = np.array([n if isinstance(n := info.get("lives"), Real) else np.inf for info in infos], float)
        elif isinstance(n := infos.get("lives"), np.ndarray) and n.shape == self.left.shape and n.dtype.kind in "iuf":
            self.left = np.where(infos.get("_lives", True), n, self.left)
        return outcome

    def _lost_one(self, row: int, info: dict[str, Any]) -> bool:
        how, lives = self._decoder.scoring[row], info.get("lives")
        if self._decoder.is_envpool and "terminated" in info:
            return bool(lives and not info["terminated"])
        if not (how.monitor and how.resumes):
            return False
        if how.monitor is ENVKIT and how.always_resumes and lives is None:
            return bool(self._decoder.inside.get_attr("_game_goes_on", [row])[0])
        return isinstance(lives, Real) and 0 < float(lives) < (np.inf if how.always_resumes else self.left[row])
