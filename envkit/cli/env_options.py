"""The flags that say how to build an env, shared by the commands that build one."""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

_WRAPPERS = """'["ClipReward", {"my_module.MyWrapper": {"k": 2}}]'"""


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the id and every flag that `env_options` reads."""
    add = parser.add_argument
    add("id", metavar="ID", help="a Gymnasium id, module:Id-v0, or an Atari game")
    protocols = "deepmind (default), dopamine, gymnasium, machado, ram or raw"
    add("--atari", default="deepmind", metavar="PROTOCOL", help=protocols)
    add("--max-episode-steps", type=int, metavar="N", help="replace the time limit; -1 removes it")
    add("--env-kwargs", type=json_object, metavar="JSON", help="arguments for the env, such as '{\"g\": 9.81}'")
    add_extension_arguments(parser)


def add_extension_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--import`, which `main` acts on, and `--wrappers`."""
    add = parser.add_argument
    add("--import", dest="imports", action="append", metavar="MODULE", help="a module that registers ids; repeatable")
    add("--wrappers", type=_json_wrappers, metavar="JSON", help=f"a wrapper to add, or a list such as {_WRAPPERS}")


def import_modules(names: Iterable[str] | None) -> None:
    """Import `names`. The working folder is searched last, here and in workers, so that it hides no package."""
    if (folder := os.getcwd()) not in sys.path:
        sys.path.append(folder)
    for name in names or ():
        try:
            import_module(name)
        except Exception as error:
            hint = " Give a module's name, without .py or slashes." if name.endswith(".py") or "/" in name else ""
            raise ImportError(f"--import {name} failed: {type(error).__name__}: {error}.{hint}") from error


def env_options(args: argparse.Namespace, render: bool = False) -> dict[str, Any]:
    """The keyword arguments for `make_env` or `make_vec`."""
    given = {name: getattr(args, name) for name in ("atari", "max_episode_steps", "env_kwargs")}
    return {**given, "wrappers": args.wrappers or (), "render_mode": "rgb_array" if render else None}


def json_object(text: str) -> dict[str, Any]:
    return _parsed(text, dict, """a JSON object such as '{"g": 9.81}'""")


def _json_wrappers(text: str) -> list[Any]:
    is_name = all(part.isidentifier() for part in text.split("."))
    value = text if is_name else _parsed(text, list | dict | str, f"a JSON list such as {_WRAPPERS}")
    return value if isinstance(value, list) else [value]


def _parsed(text: str, kind: Any, expected: str) -> Any:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), kind):
            return value
    raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
