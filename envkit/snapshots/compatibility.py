"""Describing a stack in plain text, to tell whether a snapshot fits it.

Descriptions are stored in snapshots. To change how a value is spelled is to change the format.
"""

import dataclasses
import hashlib
import os
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, lru_cache, partial
from numbers import Integral, Real
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from gymnasium import Env, Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.checks import signature
from envkit.errors import SnapshotError
from envkit.introspection import reflection
from envkit.snapshots.notes import notes_on
from envkit.snapshots.savers import Saver

_LONGEST = 200
_NEVER_COMPARED = {"env", "render_mode", "seed"}
_SIZES = frozenset({"low", "high", "n", "nvec", "start"})


def describe_layer(saver: Saver) -> dict[str, Any]:
    """A layer's class, and everything about it that must be equal in the env that is restored."""
    if isinstance(saver.layer, VectorEnv):
        return _describe(saver)
    notes, sources = notes_on(saver.layer), _sources(saver)
    if "description" not in notes or notes["description"][0] != sources:
        notes["description"] = sources, _describe(saver)
    return notes["description"][1]


def _sources(saver: Saver) -> list[Any]:
    """What a description was made from, in a form that is quick to compare."""
    own = vars(saver.layer)
    found = [saver.rules, saver.facts(), id(own.get("spec")), *map(id, own.get("_saved_kwargs", {}).values())]
    for space in saver.parts:
        found.append(weakref.ref(space))
        for name in _SIZES.intersection(vars(space)):  # They may be changed in place.
            size = getattr(space, name)
            if isinstance(size, np.ndarray):
                size = size.tobytes() if size.size <= 4096 else id(size)  # Not the bounds of a whole picture.
            found.append(size)
    return found


def _describe(saver: Saver) -> dict[str, Any]:
    layer, kind = saver.layer, type(saver.layer)
    name, origin = saver.name, reflection.module_of(kind)
    if saver.rules.from_library:  # It may move its classes between modules.
        origin = reflection.package(kind)
    facts: dict[str, Any] = {}
    if isinstance(layer, VectorEnv) and not saver.is_wrapper:
        mode = getattr(layer, "autoreset_mode", None) or AutoresetMode.NEXT_STEP
        facts = {"number of envs": layer.num_envs, "autoreset mode": AutoresetMode(mode).value}
    if facts and origin == "envkit":
        name = "VectorEnv"  # The back end makes no difference, and each env is described by a snapshot of its own.
    else:
        spec = layer.spec if isinstance(layer, (Env, VectorEnv)) and not saver.is_wrapper else None
        if not saver.is_wrapper:
            facts["id"] = getattr(spec, "id", None)
        facts |= {f"argument {key}": value for key, value in _arguments(saver, spec).items()}
    for kind_of_space in ("observation", "action"):
        attribute = f"single_{kind_of_space}_space" if isinstance(layer, VectorEnv) else f"{kind_of_space}_space"
        space = getattr(layer, attribute, None)
        if callable(space):  # PettingZoo has one for each agent.
            facts[f"{kind_of_space} spaces"] = {agent: space(agent) for agent in getattr(layer, "possible_agents", ())}
        elif not saver.is_wrapper or space is not getattr(layer.env, attribute, None):
            facts[f"{kind_of_space} space"] = space
    facts |= saver.facts()
    return {"name": name, "origin": origin, "facts": {key: _spell(value) for key, value in facts.items()}}


def compare(saved: list[dict[str, Any]], found: list[dict[str, Any]]) -> None:
    """Raise an error that names the innermost difference, if there is one."""
    if saved == found:
        return
    if [layer["name"] for layer in saved] != [layer["name"] for layer in found]:
        raise _misfit(f"it is of {_nest(saved)}, but this env is {_nest(found)}")
    for old, new in zip(reversed(saved), reversed(found), strict=True):
        # A script's class may since have moved into a module.
        if old["origin"] != new["origin"] and "__main__" not in (old["origin"], new["origin"]):
            raise _misfit(f"its {old['name']} comes from {old['origin']}, but this env's comes from {new['origin']}")
        for key in old["facts"] | new["facts"]:
            before, now = (layer["facts"].get(key, "the default") for layer in (old, new))
            if before != now:
                mutable = key.startswith("argument") and now.startswith(("[", "{", "array"))
                hint = ". If the env changes that argument in place, make it keep a copy instead" if mutable else ""
                raise _misfit(f"{old['name']}'s {key} is {before} in the snapshot, but {now} in this env{hint}")


def _misfit(difference: str) -> SnapshotError:
    return SnapshotError(f"The snapshot does not fit: {difference}. Build the env as the snapshot's env was built.")


@lru_cache(maxsize=64)
def versions(kinds: tuple[type, ...], innermost: str) -> dict[str, str]:
    """The versions of the packages of `kinds` that may be simulators, given the env's own package."""
    packages = set(map(reflection.package, kinds))
    ours = {"envkit"} if innermost == "gymnasium" else {"envkit", "gymnasium"}
    found = {package: _version(package) for package in sorted(packages - reflection.TRUSTED - ours)}
    return {package: version for package, version in found.items() if version}


def warn_of_other_versions(saved: dict[str, str]) -> None:
    """Warn if a package is not of the version in `saved`. Its state fits, but its rules may have changed."""
    for package, version in saved.items():
        if _version(package) not in (version, None):
            warnings.warn(
                f"The snapshot was taken under {package} {version}, and this is {_version(package)}. The replay is "
                f"exact only if the env's behaviour is the same in both. To be sure, install {package}=={version}.",
                stacklevel=3,
            )


@cache
def _version(package: str) -> str | None:
    from importlib import metadata  # Not at the top, where every worker would pay for it.

    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _nest(stack: list[dict[str, Any]]) -> str:
    return "(".join(layer["name"] for layer in stack) + ")" * (len(stack) - 1)


def _arguments(saver: Saver, spec: Any) -> dict[str, Any]:
    """The arguments that a layer recorded, less those at their defaults, so that a later release may add some."""
    defaults, own = _defaults(type(saver.layer)), partial(reflection.own_attribute, saver.layer)  # type: ignore[arg-type]
    recorded = dict(zip(defaults, own("_ezpickle_args", ()), strict=False))
    given = recorded | own("_ezpickle_kwargs", {}) | own("_saved_kwargs", {}) if spec is None else spec.kwargs
    ignored = _NEVER_COMPARED | saver.rules.ignored
    return {key: value for key, value in given.items() if key not in ignored and _spell(value) != defaults.get(key)}


@cache
def _defaults(kind: Any) -> dict[str, str | None]:
    parameters = list(signature(kind.__init__).parameters.values())[1:]
    return {p.name: None if p.default is p.empty else _spell(p.default) for p in parameters}


def _spell(value: Any, depth: int = 0) -> str:
    """Text that is the same for equal values, in any process."""
    text = "..." if depth > 20 else _spell_out(value, partial(_spell, depth=depth + 1))
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 20]}... #{_digest(text.encode())}"


def _spell_out(value: Any, spell: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, (bool, str)):
        return repr(value)
    if isinstance(value, Real):
        return str(int(value) if isinstance(value, Integral) or float(value).is_integer() else float(value))  # type: ignore[call-overload]
    if isinstance(value, bytes):
        return f"bytes #{_digest(value)}"
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, np.ndarray):
        if value.size <= 16 or value.dtype.hasobject:
            return spell(value.tolist())
        return f"array{value.shape} #{_digest(value.tobytes())}"
    if isinstance(value, Space):
        return _spell_space(value, spell)
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{spell(key)}: {spell(item)}" for key, item in value.items())) + "}"
    if isinstance(value, (set, frozenset)):
        return "{" + ", ".join(sorted(map(spell, value))) + "}"
    if isinstance(value, (list, tuple, range)):
        return "[" + ", ".join(map(spell, value)) + "]"
    return _spell_object(value, spell)


def _spell_space(space: Any, spell: Any) -> str:
    if isinstance(space, spaces.Box):
        low, high = (b.flat[0] if b.size and b.min() == b.max() else b for b in (space.low, space.high))
        return f"Box({spell(low)}, {spell(high)}, {space.shape}, {space.dtype})"
    if isinstance(space, spaces.Dict):
        return f"Dict({spell(list(space.spaces.items()))})"
    names = ("n", "nvec", "start", "spaces", "feature_space", "node_space", "edge_space")
    names += ("min_length", "max_length", "character_set")  # type: ignore[assignment]
    parts = [f"{name}={spell(getattr(space, name))}" for name in names if hasattr(space, name)]
    return f"{type(space).__name__}({', '.join(parts)})"


def _spell_object(value: Any, spell: Any) -> str:
    if isinstance(value, partial):
        return f"partial({spell(value.func)}, {spell(value.args)}, {spell(value.keywords)})"
    if isinstance(value, MethodType):
        return spell(value.__func__)
    if isinstance(value, FunctionType) and "<" in value.__qualname__:
        code, changed = reflection.fingerprint(value.__code__), reflection.operands(value.__code__, "STORE_DEREF")
        held = reflection.closed_over(value).items()
        fixed = {name: item for name, item in held if name not in changed and isinstance(item, (Real, str))}
        return f"{value.__name__} #{code} {spell(value.__defaults__ or ())} {spell(fixed)}"
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
        given = {field.name: (getattr(value, field.name), field.default) for field in dataclasses.fields(value)}
        chosen = {name: item for name, (item, default) in given.items() if spell(item) != spell(default)}
        return f"{type(value).__name__}({spell(chosen)})"
    # Any other object may change as the env runs. It is restored with the attribute that holds it.
    return f"a {type(value).__name__}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
