"""The entries of `wrappers=`: callables, names, and the dicts that a config file can hold."""

import functools
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import gymnasium

from envkit import wrappers as ours
from envkit.checks import whole_number

WrapperEntry = Callable[[Any], Any] | str | Mapping[str, Any]
# A function that wraps an env, and the ranks that get it. None means all.
Wrapping = tuple[Callable[[Any], Any], frozenset[int] | None]


def parse_wrappers(entries: Iterable[WrapperEntry]) -> list[Wrapping]:
    """Check each entry, and import the classes that are given by name."""
    if callable(entries) or isinstance(entries, str | Mapping) or not isinstance(entries, Iterable):
        raise TypeError(f"wrappers must be a list. For one wrapper, write wrappers=[{entries!r}].")
    return [(entry, None) if callable(entry) else _parse(entry) for entry in entries]


def _parse(entry: Any) -> Wrapping:
    config = dict(entry) if isinstance(entry, Mapping) else {"type": entry}
    ranks = config.pop("ranks", None)
    if "type" in config and set(config) <= {"type", "args"}:
        kind, arguments = config["type"], config.get("args")
    elif len(config) == 1 and "args" not in config:  # RL Zoo's form.
        ((kind, arguments),) = config.items()
    else:
        kind = arguments = None
    if not (callable(kind) or isinstance(kind, str)) or not isinstance(arguments or {}, Mapping):
        raise TypeError(
            "Each wrapper must be a callable, a name, {'module.Class': {...}} or "
            f"{{'type': class or name, 'args': {{...}}, 'ranks': [...]}}, not {entry!r}."
        )
    wrap = functools.partial(_named(kind) if isinstance(kind, str) else kind, **(arguments or {}))
    if ranks is None:
        return wrap, None
    if isinstance(ranks, str) or not isinstance(ranks, Iterable):
        raise TypeError(f"A wrapper's 'ranks' must be a list of ranks, such as [0], not {ranks!r}.")
    return wrap, frozenset(whole_number("Each of a wrapper's 'ranks'", rank, 0) for rank in ranks)


def _named(name: str) -> Any:
    """One of envkit's wrappers, else one of Gymnasium's, or "module:Class" or "module.Class"."""
    module, _, attribute = name.replace(":", ".").rpartition(".")
    try:
        homes = [import_module(module)] if module else [ours, gymnasium.wrappers]
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"The wrapper {name!r} cannot be imported: {error}.", name=error.name) from error
    for home in homes:
        if callable(found := getattr(home, attribute, None)):
            return found
    known = {key for home in homes for key in dir(home) if module or key[0].isupper()}
    near = ", ".join(map(repr, get_close_matches(attribute, known)))
    advice = f"Did you mean {near}?" if near else "Name one of envkit's or Gymnasium's, or 'module:Class'."
    raise ValueError(f"There is no wrapper {name!r}. {advice}")
