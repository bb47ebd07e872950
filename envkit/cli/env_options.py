"""The flags that say how to build an env, shared by `envkit run` and `envkit show`."""

from __future__ import annotations

import argparse
import json
from typing import Any


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", help="a Gymnasium id, module:Id-v0, or an Atari game")
    add("--atari", default="deepmind", metavar="PROTOCOL", help="deepmind (default), gymnasium, machado, ram or raw")
    add("--max-episode-steps", type=int, metavar="N", help="replace the time limit; -1 removes it")
    add("--env-kwargs", type=_json_object, metavar="JSON", help="arguments for the env, such as '{\"g\": 9.81}'")


def env_options(args: argparse.Namespace, render: bool) -> dict[str, Any]:
    """The keyword arguments for `make_env` or `make_vec`."""
    return {
        "atari": args.atari,
        "max_episode_steps": args.max_episode_steps,
        "env_kwargs": args.env_kwargs,
        "render_mode": "rgb_array" if render else None,
    }


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object such as '{{\"g\": 9.81}}', not {text!r}")
    return value
