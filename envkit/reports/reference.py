"""The two scores of each task that normalising maps to 0 and 1."""

import math
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from envkit.atari.suites import suite_game
from envkit.logs import tables
from envkit.logs.format import decode_cell, fault

Reference = Mapping[str, Sequence[float]] | str | os.PathLike[str]
Scale = tuple[float, float]

_COLUMNS = {
    "task": ("task", "game", "env", "envid", "environment"),
    "low": ("low", "random", "min"),
    "high": ("high", "human", "expert", "max"),
}


def load_reference(reference: Reference | None) -> dict[str, Scale]:
    """Check the user's reference scores, and key them by `spelling`."""
    if isinstance(reference, str | os.PathLike):
        entries = list(_read_file(Path(os.path.expanduser(reference))))
    elif isinstance(reference, Mapping | None):
        entries = [("reference", task, pair) for task, pair in (reference or {}).items()]
    else:
        raise TypeError(f"reference must be a CSV file or a dict of task: (low, high), not {reference!r:.60}.")
    scales: dict[str, Scale] = {}
    for place, task, pair in entries:
        try:
            low, high = map(float, () if isinstance(pair, str) else pair)
        except (TypeError, ValueError):
            raise ValueError(f"{place}: {task!r} needs two scores, (low, high), not {pair!r:.60}.") from None
        if not (math.isfinite(high - low) and low < high):
            raise ValueError(f"{place}: {task!r} needs finite scores with low below high, not {low:g} and {high:g}.")
        if scales.setdefault(spelling(str(task)), (low, high)) != (low, high):
            raise ValueError(f"{place}: {task!r} is given twice, with different scores. Delete one.")
    return scales


def game_named(task: str) -> str | None:
    """Return the Atari game that a name could stand for. ALE has only versions 0, 4 and 5, so `Tennis-v1` is none."""
    return None if re.search(r"-v(?![045]$)\d+$", task) else suite_game(task)


def spelling(task: str) -> str:
    """What the spellings of one task have in common."""
    return game_named(task) or re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", task).casefold())


def own_scale(task: str, scales: Mapping[str, Scale]) -> Scale | None:
    """Return the user's scores for the task, given under its id with or without the version."""
    return scales.get(spelling(task)) or scales.get(spelling(re.sub(r"-v\d+$", "", task)))


def _read_file(path: Path) -> Iterator[tuple[str, str, Sequence[float]]]:
    text = tables.read_text(path)
    if not (heading := tables.find_heading(text, path, _column_names)):
        raise ValueError(f"{path} must be a CSV file with the column names task,low,high (or game,random,human).")
    cells, _ = tables.read_cells(text[heading.end :], heading, path)
    if not cells["task"]:
        raise fault(path, heading.line, "no scores stand under the column names")
    mark = tables.decimal_mark({*cells["low"].values(), *cells["high"].values()}, heading.delimiter)
    for line, name in cells["task"].items():
        if not (task := name.strip()):
            raise fault(path, line, "task is empty")
        ends = {f"the {end} score of {task!r}": cells[end][line] for end in ("low", "high")}
        pair = [tables.read_number(cell, mark, what, path, line) for what, cell in ends.items()]
        yield f"{path}, line {line}", str(decode_cell(task)) if task[0] == "'" else task, pair


def _column_names(cells: list[str]) -> list[str] | None:
    """Name the three columns, each by the first of its usual names that is there. The others get no name."""
    words = [re.sub(r"[\W_]|scores?", "", cell.lower()) for cell in cells]
    chosen = {next((word for word in usual if word in words), None): name for name, usual in _COLUMNS.items()}
    return None if None in chosen else [chosen.get(word, "") for word in words]
