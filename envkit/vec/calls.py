"""The functions that `apply`, `call`, `get_attr`, `set_attr` and `render` run beside each env."""

from __future__ import annotations

import difflib
from typing import Any

from envkit.multi import rows as parallel
from envkit.seeding import undoing_draws


def get(name: str, env: Any) -> Any:
    return parallel.get_attribute(env, name)


def put(name: str, env: Any, value: Any) -> str | None:
    """Set an attribute. Returns a warning if no layer had it."""
    stack = parallel.layers(env)
    known = any(hasattr(type(layer), name) or hasattr(layer, name) for layer in stack)
    near = () if known else difflib.get_close_matches(name, {key for layer in stack for key in dir(layer)})
    parallel.set_attribute(env, name, value)
    if known:
        return None
    advice = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    return f"No layer of the env had an attribute {name!r}, so it was set on the outermost.{advice}"


def call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    if name == "render" and not (args or kwargs):
        return render(env)
    attribute = parallel.get_attribute(env, name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def render(env: Any) -> Any:
    return undoing_draws(env.render)
