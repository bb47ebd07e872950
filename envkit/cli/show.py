"""`envkit show`: what `make_env` builds for an id, in words and as a picture."""

from __future__ import annotations

import argparse
import sys
import textwrap
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from envkit.checks import whole_number
from envkit.cli.env_options import add_env_arguments, env_options
from envkit.cli.panels import draw_view
from envkit.introspection.layers import layers
from envkit.logs.figures import picture_format, save_figure
from envkit.make import make_env
from envkit.video.screens import frames_per_step, screen
from envkit.wrappers.first_seed import FirstSeed
from envkit.wrappers.isolate_rng import IsolateRNG

_LABEL_WIDTH = 14
_TEXT_WIDTH = 86


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_env_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="F", help="draw the screen beside what the agent sees, as a .png, .svg or .pdf file")
    add("--steps", type=int, default=12, metavar="N", help="random steps before the picture (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="S", help="seeds the picture (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    steps = whole_number("--steps", args.steps, 0)
    draw = args.output is not None
    if draw:
        picture_format(args.output)
    with closing(make_env(args.id, args.seed, **env_options(args, render=draw))) as env:
        name = args.id if env.unwrapped.spec is None else env.unwrapped.spec.id
        for label, lines in _facts(name, env).items():
            print(f"{label:<{_LABEL_WIDTH}}" + f"\n{'':<{_LABEL_WIDTH}}".join(lines))
        if draw:
            _draw(name, env, _play(env, steps), args.output)


def _draw(name: str, env: gymnasium.Env[Any, Any], observation: Any, path: str) -> None:
    picture = screen(env)
    if isinstance(picture, str):
        print(f"envkit: Drawing only the observation. {picture}", file=sys.stderr)
    config = env.get_wrapper_attr("atari_config") if _is_atari(env) else None
    title = name if config is None else f"{name}, {config} protocol"
    stacked = config is not None and config.frame_stack is not None
    shown = None if isinstance(picture, str) else picture
    save_figure(draw_view(title, shown, env.observation_space, observation, stacked), path)
    print(f"Wrote {path}")


def _play(env: gymnasium.Env[Any, Any], steps: int) -> Any:
    observation, _ = env.reset()
    for _ in range(steps):
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            break
    return observation


def _is_atari(env: gymnasium.Env[Any, Any]) -> bool:
    return env.has_wrapper_attr("atari_config")


def _facts(name: str, env: gymnasium.Env[Any, Any]) -> dict[str, list[str]]:
    base: Any = env.unwrapped
    with np.printoptions(precision=3, threshold=8, edgeitems=2):
        facts = {"Env": name, "Observations": str(env.observation_space), "Actions": str(env.action_space)}
    if hasattr(base, "get_action_meanings"):
        facts["Actions"] += ": " + " ".join(base.get_action_meanings())
    steps = [limit for layer in layers(env) if (limit := _step_limit(layer))]
    limits = [f"{min(steps):,} steps"] if steps else []
    if _is_atari(env):
        facts["Protocol"] = _protocol(env)
        if (frames := base.ale.getInt("max_num_frames_per_episode")) > 0:
            limits.append(f"{frames:,} emulator frames")
    facts["Time limit"] = " or ".join(limits) or "none"
    lines = {label: textwrap.wrap(" ".join(text.split()), _TEXT_WIDTH) for label, text in facts.items()}
    lines["Stack"] = [
        line
        for layer in layers(env)
        if not isinstance(layer, FirstSeed | IsolateRNG)  # They are there only for this command's --seed.
        for line in textwrap.wrap(_layer(layer), _TEXT_WIDTH, subsequent_indent="    ")
    ]
    return lines


def _step_limit(layer: Any) -> int | None:
    return getattr(layer, "max_episode_steps", None) or getattr(layer, "_max_episode_steps", None)


def _protocol(env: gymnasium.Env[Any, Any]) -> str:
    config, base = env.get_wrapper_attr("atari_config"), env.unwrapped
    sticky = base.ale.getFloat("repeat_action_probability")  # type: ignore[attr-defined]
    can_fire = "FIRE" in base.get_action_meanings()  # type: ignore[attr-defined]
    parts = [
        f"frame skip {frames_per_step(env):g}",
        f"sticky actions {sticky:g}" if sticky else "no sticky actions",
        f"1 to {config.noop_max} no-ops" if config.noop_max else "no no-ops",
        "a life is an episode" if config.episodic_life else "whole games",
        "FIRE on reset" if config.fire_reset and can_fire else "",
        "sign of reward" if config.clip_reward else "raw rewards",
    ]
    return f"{config}: {', '.join(filter(None, parts))}"


def _layer(layer: Any) -> str:
    """The layer's class and the arguments it recorded, less those that are unset or too long for a line."""
    arguments = getattr(layer, "_saved_kwargs", None) or {}
    if layer is layer.unwrapped and layer.spec is not None:
        arguments = layer.spec.kwargs
    shown = [f"{key}={value!r}" for key, value in arguments.items() if value is not None and repr(value) != "()"]
    listed = ", ".join(text for text in shown if len(text) <= 60)
    return type(layer).__name__ + (f"({listed})" if listed else "")
