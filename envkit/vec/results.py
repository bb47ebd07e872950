"""From the reports of a step or a reset to the infos that the caller returns."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from envkit.vec import infos as batching
from envkit.vec.parcels import Pickled, unseal
from envkit.vec.reports import CALL, Failure, Report

_ROW = itemgetter(0)


def open_parcel(index: int, parcel: Any) -> Any:
    """A value from env `index`. If it cannot be loaded here, the `EnvError` names that env."""
    if type(parcel) is not Pickled:
        return parcel
    try:
        return unseal(parcel)
    except Exception as error:
        failure = Failure.raised(index, CALL, error)
        raise failure._replace(summary=f"returned a value that cannot be unpickled: {error!r}").as_error() from error


def merge_infos(reports: Sequence[Report], n: int, rows: dict[int, int] | None = None) -> dict[str, Any]:
    """Batch the infos of `reports` into `n` rows. `rows` gives each env's row, where that is not its index."""
    records: list[Any] = []
    finals: list[Any] = []
    restarted: list[int] = []
    for report in reports:
        records += report.values
        finals += report.finals
        restarted += report.restarted
    infos: dict[str, Any] = {}
    if records:
        records = [
            (index if rows is None else rows[index], entry if entry[0] else (None, open_parcel(index, entry[1])))
            for index, entry in records
        ]
        records.sort(key=_ROW)
        infos = batching.batch_records(records, n)
    if finals:
        observations, last_infos = [], []
        for index, (observation, info) in finals:
            row = index if rows is None else rows[index]
            observations.append((row, open_parcel(index, observation)))
            last_infos.append((row, open_parcel(index, info)))
        ended = batching.mask(observations, n)
        infos["final_obs"], infos["_final_obs"] = batching.objects(observations, n), ended
        infos["final_info"], infos["_final_info"] = batching.batch_infos(last_infos, n), ended.copy()
    if restarted:
        flags = batching.mask([(index if rows is None else rows[index], True) for index in restarted], n)
        infos["restarted"], infos["_restarted"] = flags, flags.copy()
    return infos
