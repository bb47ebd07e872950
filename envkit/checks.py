"""Argument checks whose errors name the argument."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def whole_number(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int, if it is a Python or NumPy integer within the bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = int(value)
    if number < minimum or (maximum is not None and number > maximum):
        bounds = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {bounds}, but {name}={number} was given.")
    return number


def real_number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a float, if it is finite and within the bounds."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not (math.isfinite(number) and minimum <= number <= maximum):
        raise ValueError(f"{name} must be a finite number from {minimum} to {maximum}, but {name}={number} was given.")
    return number


def positive_number(name: str, value: Any) -> float:
    """Return `value` as a float, if it is finite and above zero."""
    number = real_number(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, but {name}={number} was given.")
    return number


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`, if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def switch(name: str, value: Any) -> bool:
    """Return `value` as a bool, if it is a Python or NumPy bool, 0 or 1. A string such as "no" would count as True."""
    if not (isinstance(value, bool | np.bool_ | Integral) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {value!r:.80}.")
    return bool(value)


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, without evaluating annotations: their names may be imported for type checkers alone."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def takes(function: Any, name: str, or_any: bool = False) -> bool:
    """Whether `function` is one with a parameter of this name, or with `or_any`, one with `**kwargs`."""
    parameters = signature(function).parameters.values() if callable(function) else ()
    return any(each.name == name or (or_any and each.kind is each.VAR_KEYWORD) for each in parameters)
