"""`envkit show`: what `make_env` builds for an id, in words and as a picture."""

import argparse
import sys
import textwrap
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from envkit.checks import whole_number
from envkit.cli.env_options import add_env_arguments, env_options
from envkit.introspection.layers import layers
from envkit.logs.plotting import output_format, save_figure
from envkit.make import make_env
from envkit.video.screens import frames_per_step, screen
from envkit.wrappers.first_seed import FirstSeed
from envkit.wrappers.isolate_rng import IsolateRNG
from envkit.wrappers.monitor import OuterEnds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_env_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="F", help="draw the screen beside what the agent sees, as a .png, .svg or .pdf file")
    add("--steps", type=int, default=12, metavar="N", help="random steps before the picture (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="S", help="seeds the picture (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    steps = whole_number("--steps", args.steps, 0)
    if draw := args.output is not None:
        output_format(args.output)
    with closing(make_env(args.id, args.seed, **env_options(args, render=draw))) as env:
        name = args.id if env.unwrapped.spec is None else env.unwrapped.spec.id
        config = env.get_wrapper_attr("atari_config") if env.has_wrapper_attr("atari_config") else None
        for label, text in _facts(name, env, config).items():
            _say(label, text)
        stack = [layer for layer in layers(env) if not isinstance(layer, FirstSeed | IsolateRNG | OuterEnds)]
        for number, layer in enumerate(stack):
            _say("" if number else "Stack", _layer(layer), indent=4)
        if draw:
            _draw(name, env, config, steps, args.output)


def _say(label: str, text: str, indent: int = 0) -> None:
    print(f"{label:14}" + f"\n{'':{14 + indent}}".join(textwrap.wrap(" ".join(text.split()), 86)))


def _draw(name: str, env: gymnasium.Env[Any, Any], config: Any, steps: int, path: str) -> None:
    from envkit.cli.panels import draw_view  # It imports matplotlib.

    observation, _ = env.reset()
    for _ in range(steps):
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            break
    if isinstance(picture := screen(env), str):
        print(f"envkit: Drawing only the observation. {picture}", file=sys.stderr)
    title, stacked = (f"{name}, {config} protocol", config.frame_stack is not None) if config else (name, False)
    shown = None if isinstance(picture, str) else picture
    save_figure(draw_view(title, shown, env.observation_space, observation, stacked), path)
    print(f"Wrote {path}")


def _facts(name: str, env: gymnasium.Env[Any, Any], config: Any) -> dict[str, str]:
    base: Any = env.unwrapped
    with np.printoptions(precision=3, threshold=8, edgeitems=2):
        facts = {"Env": name, "Observations": str(env.observation_space), "Actions": str(env.action_space)}
    if hasattr(base, "get_action_meanings"):
        facts["Actions"] += ": " + " ".join(base.get_action_meanings())
    steps = [getattr(layer, key, None) for layer in layers(env) for key in ("max_episode_steps", "_max_episode_steps")]
    limits = [f"{min(filter(None, steps)):,} steps"] if any(steps) else []
    if config:
        sticky = base.ale.getFloat("repeat_action_probability")
        parts = [
            f"frame skip {frames_per_step(env):g}",
            f"sticky actions {sticky:g}" if sticky else "no sticky actions",
            f"1 to {config.noop_max} no-ops" if config.noop_max else "no no-ops",
            "a life is an episode" if config.episodic_life else "whole games",
            "FIRE on reset" if config.fire_reset and "FIRE" in base.get_action_meanings() else "",
            "sign of reward" if config.clip_reward else "raw rewards",
        ]
        facts["Protocol"] = f"{config}: {', '.join(filter(None, parts))}"
        if (frames := base.ale.getInt("max_num_frames_per_episode")) > 0:
            limits.append(f"{frames:,} emulator frames")
    return {**facts, "Time limit": " or ".join(limits) or "none"}


def _layer(layer: Any) -> str:
    """The layer's class and the arguments it recorded, less those that are unset or too long for a line."""
    arguments = getattr(layer, "_saved_kwargs", None) or {}
    if layer is layer.unwrapped and layer.spec is not None:
        arguments = layer.spec.kwargs
    shown = [f"{key}={value!r}" for key, value in arguments.items() if value is not None and repr(value) != "()"]
    listed = ", ".join(text for text in shown if len(text) <= 60)
    return type(layer).__name__ + (f"({listed})" if listed else "")
