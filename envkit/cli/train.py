"""`envkit train`: train a reference agent. Each algorithm is a subcommand whose flags are its settings."""

import argparse
from typing import Any

from envkit.agents import train
from envkit.agents.algorithms import ALGORITHMS
from envkit.cli.env_options import add_extension_arguments, json_object

_KINDS: dict[type, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    str: {"metavar": "TEXT"},
    dict: {"type": json_object, "metavar": "JSON"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For an algorithm's settings, see envkit train ALGO --help."
    algorithms = parser.add_subparsers(dest="algorithm", required=True, metavar="ALGO")
    for name, agent in ALGORITHMS.items():
        subparser = algorithms.add_parser(name, help=agent.__doc__, description=agent.__doc__, allow_abbrev=False)
        add = subparser.add_argument
        add("env_id", metavar="ID", help="a Gymnasium id or an Atari game")
        add("--steps", type=int, metavar="N", help="agent steps over all envs; a resumed run remembers it")
        add("--run-dir", required=True, metavar="D", help="the folder for settings, logs and checkpoints")
        add("--resume", action="store_true", help="go on from the folder's latest checkpoint")
        add("--progress", action=argparse.BooleanOptionalAction, help="show a progress bar (default: on a terminal)")
        add_extension_arguments(subparser)
        add = subparser.add_argument_group("settings").add_argument
        usual, images = agent.defaults(images=False), agent.defaults(images=True)
        for key, setting in agent.declared().items():
            if setting.kind in _KINDS:
                default = f"default: {usual[key]}" + ("" if images[key] == usual[key] else f"; images: {images[key]}")
                form = {"choices": setting.choices} if setting.choices else _KINDS[setting.kind]
                text = setting.help if usual[key] in (None, "") else f"{setting.help} ({default})"
                add("--" + key.replace("_", "-"), help=text, **form)


def run(args: argparse.Namespace) -> None:
    # A flag that was not given is left out, because its default depends on the env, or on the stored run.
    result = train(**{name: value for name, value in vars(args).items() if value is not None})
    best = "" if result["best_mean"] is None else " Best evaluation: {best_mean:.2f}, at step {best_steps}."
    print(("Trained for {steps} steps." + best).format(**result))
    if "option_usage" in result:
        print("Share of the steps that each option took:", ", ".join(f"{part:.1%}" for part in result["option_usage"]))
