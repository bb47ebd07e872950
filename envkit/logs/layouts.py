"""Which folders of a tree are runs, and of which method and task: from a pattern, or as is usual."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from envkit.logs.reader import EVALUATION, find_runs
from envkit.logs.runs import Folders, Run, some

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Parts = tuple[str, ...]

_FIELD = re.compile(r"(\{method\}|\{task\}|\{seed\}|\*)")
_VARIANT = r"(?:NoFrameskip|Deterministic)?(?:[-_]v\d+)?"

# How surely a folder's name marks one of several repeats. A number inside a name does not: batch-32, batch-64.
_NO, _ID, _NUMBER, _COUNT, _SEED = range(5)
_DATE = r"(?:openai-)?20\d\d-?(?:0[1-9]|1[012])-?\d\d[-_.:T \d]*"
_SEEDS = {
    _SEED: r"[-_., ]*seed[-_= ]?\d+|__\d+__\d{10}$",  # The second is CleanRL's seed and start time.
    _COUNT: r"(?:^|[-_., ]+)(?:run|s)[-_= ]?\d+(?=$|[-_, ])|^(?:trial|rep|repeat)[-_= ]?\d+$",
    _ID: rf"^(?:version[-_= ]?\d+|{_DATE}|(?!\d+$)[\da-f]{{8}}(?:-?[\da-f]{{4}})*)$",
    _NUMBER: r"^\d+$",
}


class Layout:
    """A pattern for the folders of runs. `{seed}` and `*` match any name, and several `{method}` make one name."""

    def __init__(self, pattern: str) -> None:
        self.pattern = str(pattern).replace(os.sep, "/").strip("/")
        self.depth, self._pieces = self.pattern.count("/") + 1, _FIELD.split(self.pattern)
        if len(self._pieces) == 1 or re.search("[{}]", "".join(self._pieces[::2])):
            raise ValueError(f"layout takes {{method}}, {{task}}, {{seed}} and *, joined by /, but it is {pattern!r}.")

    def read(self, path: Path, env_id: str | None = None) -> tuple[str, str] | None:
        """Return the method and the task that the end of `path` names, or None if it does not fit."""
        text, fields = "/".join(_absolute(path)[-self.depth :]), self._pieces[1::2]
        for task in (_task_name(env_id or ""), "[^/]+"):  # The id settles where the task is in a_b_c_0.
            spelled = {"{task}": f"((?i:{task}))", "{method}": "([^/]+?)" if "{task}" in fields else "([^/]+)"}
            pieces = [spelled.get(p, "([^/]+?)") if i % 2 else re.escape(p) for i, p in enumerate(self._pieces)]
            if found := re.fullmatch("".join(pieces), text):
                pairs = list(zip(fields, found.groups(), strict=True))
                method, task = ("/".join(v for f, v in pairs if f == field) for field in ("{method}", "{task}"))
                return method, task
        return None


def training_folders(paths: Paths, layout: Layout | None, notes: list[str]) -> Folders:
    """Return each run under `paths` once. `notes` names the other logs."""
    listed = [Path(os.path.expanduser(p)) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not listed:
        raise ValueError("paths is empty. Give at least one log or folder.")
    found, left_out = dict[Path, tuple[Path, tuple[Path, list[Path]]]](), dict[Path, str]()
    for given in listed:
        for path, files in _training_runs(given, layout, left_out).items():
            found.setdefault(path.resolve(), (path, (given, files)))
    for why in dict.fromkeys(left_out.values()):
        if names := [path for path in left_out if left_out[path] == why and path.resolve() not in found]:
            notes.append(f"{why} are left out: {some(names)}.")
    return dict(found.values())


def _training_runs(given: Path, layout: Layout | None, left_out: dict[Path, str]) -> dict[Path, list[Path]]:
    """Return the runs under `given` with their logs, and add the other logs to `left_out`, each with the reason."""
    runs = find_runs(given)

    def leave_out(paths: Iterable[Path], why: str) -> None:
        """Each path is a run or a log. If they are all that there is, they are what the caller asked for."""
        nonlocal runs
        gone = dict.fromkeys(paths, why)
        kept = {path: [file for file in files if file not in gone] for path, files in runs.items() if path not in gone}
        if any(kept.values()):
            runs = {path: files for path, files in kept.items() if files}
            left_out.update(gone)

    def depth(path: Path) -> int:
        return len(path.relative_to(given).parts)

    if layout is not None:
        fitting = min(layout.depth, max(map(depth, runs)))  # `given` may lie inside the pattern.
        if len(unfit := [path for path in runs if depth(path) != fitting or not layout.read(path)]) == len(runs):
            raise ValueError(f"No folder of logs in {given} fits the layout {layout.pattern!r}. One is {min(runs)}.")
        leave_out(unfit, "Logs that do not fit the layout")
    else:  # A name such as `eval-freq-10` may be a method's, unless it stands in or beside a training run.
        named = [(path, word) for path in runs if path != given and (word := EVALUATION.search(path.name))]
        held_out = [p for p, word in named if word[0] == p.name or runs.keys() & {*p.parents, p.parent / "train"}]
        leave_out(held_out, "Evaluation logs")
    leave_out([file for files in runs.values() for file in files if EVALUATION.search(file.name)], "Evaluation logs")
    outer = {path: min(found) for path in runs if (found := runs.keys() & path.parents)}
    if len(set(outer.values())) < len(outer):
        inner, usual = max(outer, key=depth), ("{method}", "{method}/{seed}", "{method}/{task}/{seed}")
        patterns = ["{method}/" * (n - 3) + usual[min(n, 3) - 1] for n in map(depth, (inner, outer[inner])) if n]
        raise _choose_layout(f"There are logs in {outer[inner]}, and in several folders below it", patterns)
    leave_out(outer, "Logs in a folder inside another run's folder")
    return runs


def name_runs(
    runs: Sequence[Run], layout: Layout | None, group: str, is_task: Callable[[str], object] = lambda _: False
) -> list[str]:
    """Set each run's `task` and `method`, and return notes. `is_task` knows a task's folder, for logs without an id."""
    root = _shared_start([_absolute(run.given) for run in runs])
    below, notes = [_absolute(run.path)[len(root) :] for run in runs], []
    if layout is not None:
        stated = [layout.read(run.path, run.env_id) or ("", "") for run in runs]
        folders = Counter(env_id for env_id, _ in {(r.env_id, s[1]) for r, s in zip(runs, stated, strict=True)})
        for run, (_, task) in zip(runs, stated, strict=True):  # One env in two folders is two tasks.
            run.task = run.env_id if run.env_id and folders[run.env_id] == 1 else task
    elif guessed := _find_tasks(runs, root, below, is_task):
        notes.append(f"Some logs name no env, so a folder such as {guessed} is taken for the task. --layout can say.")
    nicknames = _nicknames(runs, below)
    marked = [_without_task(parts, run.task, nicknames.get(run.task)) for run, parts in zip(runs, below, strict=True)]
    keys: Sequence[Sequence[str | None]] = marked
    if group == "seeds":
        keys = _without_seeds(runs, marked) if layout is None else [(method,) for method, _ in stated]
    elif group == "path":
        keys = [_without_task(_absolute(run.given)[len(root) :], run.task, nicknames.get(run.task)) for run in runs]
    elif group == "all":
        keys = [_names(_shared_start(below))] * len(runs)
    above = _names(_without_task(root, runs[0].task if len({run.task for run in runs}) == 1 else ""))[-1:] or ("",)
    methods = [(*above, *filter(None, key)) for key in keys]
    labels = _labels(list(dict.fromkeys(methods)))
    for run, method in zip(runs, methods, strict=True):
        run.method = labels[method]
    return notes


def _find_tasks(runs: Sequence[Run], root: Parts, below: list[Parts], is_task: Callable[[str], object]) -> str:
    """A log without an id takes the task that its path names, or else the GAME of METHOD/GAME/SEED. Return one such."""
    env_ids, guessed = sorted({run.env_id for run in runs if run.env_id}), ""
    for run, parts in zip(runs, below, strict=True):
        named = (env_id for env_id in env_ids if None in _without_task(parts, env_id))
        run.task = run.env_id or next(named, "") or next(filter(is_task, (_names(root)[-1:] + _names(parts))[::-1]), "")
        if not run.task and _names(parts)[1:]:
            run.task = guessed = _names(parts)[-1]
    return guessed


def _nicknames(runs: Sequence[Run], below: list[Parts]) -> dict[str, str]:
    """Find folders such as `cheetah` in METHOD/GAME/SEED: a name that all the runs of one task have, and no others."""
    unnamed = [(r.task, _names(p)) for r, p in zip(runs, below, strict=True) if None not in _without_task(p, r.task)]
    pairs = {(task, names[-1] if names[1:] else "") for task, names in unnamed}
    tasks, folders = Counter(task for task, _ in pairs), Counter(folder for _, folder in pairs)
    return {task: folder for task, folder in pairs if tasks[task] == folders[folder] == 1}


def _without_task(parts: Parts, task: str, nickname: str | None = None) -> tuple[str | None, ...]:
    """Take the task's name out of the last folder that has it. None marks the place."""
    # RL Zoo adds a number to the name, and may add a UUID.
    pattern = rf"(?i)(?:^|[-_., ]+){_task_name(task)}(?:_\d+(?:_[\da-f-]{{36}})?$)?(?![^\W_])"
    rests = ["" if part in (task, nickname) else re.sub(pattern, "", part, count=1) for part in parts]
    found = [index for index, part in enumerate(parts) if rests[index] != part]
    if not found:
        return parts
    index = max(found, key=lambda index: (not rests[index], index))
    return (*parts[:index], *filter(None, [rests[index].strip("-_., ")]), None, *parts[index + 1 :])


@lru_cache(1024)
def _task_name(task: str) -> str:
    """A pattern for `ALE/MsPacman-v5` as `ms_pacman`, `ALE_MsPacman-v5` or `env=MsPacman`."""
    namespace, _, name = task.rpartition(":")[2].rpartition("/")
    letters = r"[-_. ']*".join(re.findall(r"[^\W_]", re.sub(rf"{_VARIANT}$", "", name))) or "(?!)"
    return rf"(?:(?:env|game|task)[\w.]*=)?(?:(?:{re.escape(namespace)}|ALE)[-_.]?)?{letters}{_VARIANT}"


@lru_cache(4096)
def _seed(name: str | None) -> tuple[int, str]:
    """Return the kind of seed in a folder's name, and the rest of the name."""
    for kind, pattern in _SEEDS.items():
        if name and (rest := re.sub(pattern, "", name, flags=re.IGNORECASE)) != name:
            return kind, rest.strip("-_., ")
    return _NO, name or ""


def _names(parts: Sequence[str | None]) -> Parts:
    return tuple(rest for _, rest in map(_seed, parts) if rest)


def _without_seeds(runs: Sequence[Run], marked: list[tuple[str | None, ...]]) -> list[Parts]:
    """Take the surest seed out of each path, and ids. Other numbers stay, unless they could as well be the seed."""
    keys, tails, rivals = [], set(), defaultdict(list)
    for run, parts in zip(runs, marked, strict=True):
        after = parts.index(None) + 1 if None in parts else 0
        kinds, rests = map(list, zip(*map(_seed, (*parts, "")), strict=True))
        for index, part in enumerate(parts):
            if part and index >= after > 0 and re.sub(r"_\d+$", "/", part.lower()) in {f"{p}/".lower() for p in parts}:
                kinds[index], rests[index] = _ID, ""  # Stable-Baselines3 numbers its runs: ppo/Pong/PPO_1.
            # A method may be called s4 or 100, where the seed is below the task. A date above it is no repeat.
            elif kinds[index] == _ID and not index >= after > 0:
                kinds[index] = _NO
        found = [i for i, kind in enumerate(kinds) if kind]
        found = [i for i in found if i >= after or kinds[i] == _SEED] or found
        seed = max(found, key=lambda i: (kinds[i], i), default=len(parts))
        sure = kinds[seed] == _SEED
        gone = [i for i in found if i == seed or kinds[i] == _ID or (sure and kinds[i] > _NUMBER)]
        names = [rests[i] if i in gone else part or "" for i, part in enumerate(parts)]
        keys.append(tuple(filter(None, names)))
        tails.add(tuple(filter(None, names[seed + 1 :])))
        if found[1:] and not sure and (kinds[seed] == _NUMBER or seed < found[-1]):
            others = tuple(part for i, part in enumerate(parts) if i not in found)
            rivals[run.task, others].append((parts[seed], keys[-1], run))
    for alike in rivals.values():
        seeds, methods, (run, *_) = zip(*alike, strict=True)
        if len(set(seeds)) < len(seeds) and len(set(seeds)) + len(set(methods)) > 2:
            raise _unclear(run)
    tail = len(tails.pop()) if len(tails) == 1 else 0  # As `logs` in ppo/0/logs.
    return [key[: len(key) - tail] for key in keys]


def _unclear(run: Run) -> ValueError:
    parts = run.path.relative_to(run.given).parts or run.path.parts[-3:]
    fields = ["{task}" if _without_task((part,), run.task) == (None,) else "{method}" for part in parts]
    seeds = [index for index, part in enumerate(parts) if _seed(part)[0]]
    choices = [[index] for index in seeds[::-1]] + [seeds]
    patterns = ("/".join("{seed}" if i in chosen else field for i, field in enumerate(fields)) for chosen in choices)
    return _choose_layout(f"In {run.path}, more than one folder could be the seed", patterns)


def _choose_layout(doubt: str, patterns: Iterable[str]) -> ValueError:
    listed = " or ".join(f'"{pattern}"' for pattern in dict.fromkeys(patterns))
    return ValueError(f"{doubt}. Choose with --layout (or layout=): {listed}.")


def _absolute(path: Path) -> Parts:
    return Path(os.path.abspath(path)).parts


def _shared_start(paths: list[Parts]) -> Parts:
    return tuple(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def _labels(keys: list[Parts]) -> dict[Parts, str]:
    """Name each path by the parts that the others do not share."""
    if len(keys) == 1:
        return {keys[0]: next((part for part in keys[0][::-1] if not part.isdigit()), keys[0][-1])}
    start = min(len(_shared_start(keys)), min(map(len, keys)) - 1)
    names = [key[start:] for key in keys]
    while all(len(name) > 1 and name[-1] == names[0][-1] for name in names):
        names = [name[:-1] for name in names]
    return {key: "/".join(name) for key, name in zip(keys, names, strict=True)}
