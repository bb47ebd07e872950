"""Finding the episodes that a Monitor reported in one step's infos."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from envkit.infos import info_row
from envkit.outcomes.scoring import is_report


class Episode(NamedTuple):
    """A finished episode: the env's `index`, the return `r` and the length `l` in agent steps."""

    index: int  # type: ignore[assignment]
    r: float
    l: int  # noqa: E741


def finished_episodes(infos: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[Episode]:
    """Return the episodes that a monitor reported in this step or reset, in any autoreset mode.

    `infos` may be a vector env's, a pool's (`index` is then the env id), a list with a dict for each env, or one env's.
    An env's own "episode" key is taken for a report only if it has "r" and "l", and there is no envkit monitor.
    """
    if not isinstance(infos, Mapping):
        if not isinstance(infos, list | tuple) or not all(isinstance(info, Mapping) for info in infos):
            raise TypeError(f"finished_episodes takes the infos, the last value of step(), not {type(infos).__name__}.")
        return [found._replace(index=i) for i, info in enumerate(infos) for found in finished_episodes(info)]
    if "episode" not in infos and "final_info" not in infos:
        return []
    rows = _reported_rows(infos)
    # A pool's ids have no mask, and an env's own have one.
    ids = infos.get("env_id") if "_env_id" not in infos and ("_episode" in infos or "final_info" in infos) else None
    ids = ids if isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and ids.ndim == 1 else None
    return [Episode(i if ids is None else int(ids[i]), float(row["r"]), int(row["l"])) for i, row in rows.items()]


def _reported_rows(infos: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    """Map each batch row that reports an episode to that report. One that stands in both places counts once."""
    rows: dict[int, dict[str, Any]] = {}
    by_autoreset = "_final_info" not in infos or infos.keys() & {"final_obs", "_final_obs", "final_observation"}
    final = infos.get("final_info") if by_autoreset else None
    if isinstance(final, list | np.ndarray):  # CleanRL's layout: a dict or None for each env.
        each = {i: _reported_rows(info) for i, info in enumerate(final) if isinstance(info, Mapping)}
        rows = {i: report for i, found in each.items() for report in found.values()}
    for place in (infos, final):
        if not isinstance(place, Mapping) or not is_report(report := place.get("episode", {})):
            continue  # Without a monitor, the key is the env's own.
        if "_episode" in place and np.ndim(report["r"]):  # In one env's info, it is no mask.
            rows.update({int(i): info_row(dict(report), int(i)) for i in np.flatnonzero(place["_episode"])})
        elif np.size(report["r"]) == 1:
            rows[0] = {"r": np.ravel(report["r"])[0], "l": np.ravel(report["l"])[0]}
    return dict(sorted(rows.items()))


def set_aside(info: dict[str, Any], key: str = "episode", batched: bool = False) -> dict[str, Any]:
    """Return a copy of `info` in which the env's own `key` is `env_<key>`, with its mask if `batched`.

    A value that already stands under that name moves on in the same way, so nothing is lost. So does a column
    `_<key>`, which stands where the mask belongs.
    """
    if key not in info:
        return set_aside(info, f"_{key}", batched) if batched and f"_{key}" in info else dict(info)
    moved = set_aside(info, f"env_{key}", batched)
    moved[f"env_{key}"] = moved.pop(key)
    if batched and f"_{key}" in moved:
        moved[f"_env_{key}"] = moved.pop(f"_{key}")
    return moved
