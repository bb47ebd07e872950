"""The last observations that same-step autoreset puts in the infos."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space

from envkit.spaces import row


def final_observations(space: Space[Any], infos: dict[str, Any], terminations: Any, truncations: Any) -> dict[int, Any]:
    """The last observation of each env whose episode ended in this step of a same-step vector env.

    Gymnasium gives an array of objects and a mask. ALE gives a full batch, whose other rows mean nothing, and no mask.
    """
    finals = infos["final_obs"]
    ended = infos["_final_obs"] if "_final_obs" in infos else np.logical_or(terminations, truncations)
    rows = ended.nonzero()[0].tolist()
    if isinstance(finals, np.ndarray) and finals.dtype == object:
        return {index: finals[index] for index in rows}
    return {index: row(space, finals, index) for index in rows}


def with_final_observations(infos: dict[str, Any], finals: dict[int, Any], n: int) -> dict[str, Any]:
    """A copy of `infos` with these last observations, in Gymnasium's layout. With none, `infos` itself."""
    if not finals:
        return infos
    values, mask = np.empty(n, object), np.zeros(n, bool)
    for index, observation in finals.items():
        values[index], mask[index] = observation, True
    return {**infos, "final_obs": values, "_final_obs": mask}
