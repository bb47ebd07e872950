"""The flags that say how to build an env, shared by the commands that build one."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the id and every flag that `env_options` reads."""
    add = parser.add_argument
    add("id", metavar="ID", help="a Gymnasium id, module:Id-v0, or an Atari game")
    protocols = "deepmind (default), dopamine, gymnasium, machado, ram or raw"
    add("--atari", default="deepmind", metavar="PROTOCOL", help=protocols)
    add("--max-episode-steps", type=int, metavar="N", help="replace the time limit; -1 removes it")
    add("--env-kwargs", type=_json_object, metavar="JSON", help="arguments for the env, such as '{\"g\": 9.81}'")
    add_extension_arguments(parser)


def add_extension_arguments(parser: argparse.ArgumentParser, default: Any = None) -> None:
    """Add `--import` and `--wrappers`, which fill the lists `args.imports` and `args.wrappers`.

    Args:
        parser: A command's parser.
        default: With `argparse.SUPPRESS`, a flag that is not given leaves no attribute. Otherwise it leaves `[]`.
    """
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=default or [],
        metavar="MODULE",
        help="import this module first, for the ids that it registers; may be repeated",
    )
    parser.add_argument(
        "--wrappers",
        type=_json_wrappers,
        default=default or [],
        metavar="JSON",
        help='a wrapper to add, or a list such as \'["ClipReward", {"my_module.MyWrapper": {"k": 2}}]\'',
    )


def import_modules(names: Iterable[str]) -> None:
    """Import `names`. From now on, modules in the working folder can be imported, here and in workers.

    The folder is searched last, so that a stray file there hides no installed package.
    """
    if (folder := os.getcwd()) not in sys.path:
        sys.path.append(folder)
    for name in names:
        try:
            import_module(name)
        except Exception as error:
            hint = " Give a module's name, without .py or slashes." if name.endswith(".py") or "/" in name else ""
            raise ImportError(f"--import {name} failed: {type(error).__name__}: {error}.{hint}") from error


def env_options(args: argparse.Namespace, render: bool) -> dict[str, Any]:
    """Import what `--import` names, and return the keyword arguments for `make_env` or `make_vec`."""
    import_modules(args.imports)
    return {
        "atari": args.atari,
        "max_episode_steps": args.max_episode_steps,
        "env_kwargs": args.env_kwargs,
        "wrappers": args.wrappers,
        "render_mode": "rgb_array" if render else None,
    }


def _json_object(text: str) -> dict[str, Any]:
    value = _parsed(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object such as '{{\"g\": 9.81}}', not {text!r}")
    return value


def _json_wrappers(text: str) -> list[Any]:
    value = text if all(part.isidentifier() for part in text.split(".")) else _parsed(text)
    if not isinstance(value, list | dict | str):
        example = '["ClipReward", {"FrameStack": {"k": 2}}]'
        raise argparse.ArgumentTypeError(f"expected a JSON list such as '{example}', not {text!r}")
    return value if isinstance(value, list) else [value]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
