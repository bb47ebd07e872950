"""`envkit train`: train a reference agent. Each algorithm is a subcommand whose flags are its settings."""

import argparse
import json
from dataclasses import Field, fields
from typing import Any

from envkit.agents import train
from envkit.agents.algorithms import ALGORITHMS
from envkit.agents.settings import Settings
from envkit.cli.env_options import add_extension_arguments, import_modules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For an algorithm's settings, see envkit train ALGO --help."
    algorithms = parser.add_subparsers(dest="algorithm", required=True, metavar="ALGO")
    for name, agent in ALGORITHMS.items():
        subparser = algorithms.add_parser(name, help=agent.__doc__, description=agent.__doc__, allow_abbrev=False)
        add = subparser.add_argument
        add("id", metavar="ID", help="a Gymnasium id or an Atari game")
        add("--steps", type=int, metavar="N", help="agent steps over all envs; a resumed run remembers it")
        add("--run-dir", required=True, metavar="D", help="the folder for settings, logs and checkpoints")
        add("--resume", action="store_true", help="go on from the folder's latest checkpoint")
        add("--progress", action=argparse.BooleanOptionalAction, help="show a progress bar (default: on a terminal)")
        add_extension_arguments(subparser, argparse.SUPPRESS)
        group = subparser.add_argument_group("settings")
        for declared in fields(agent.SETTINGS):
            if declared.name not in ("imports", "wrappers"):
                group.add_argument("--" + declared.name.replace("_", "-"), **_flag(declared, agent.SETTINGS))


def run(args: argparse.Namespace) -> None:
    names = [declared.name for declared in fields(ALGORITHMS[args.algorithm].SETTINGS)]
    settings = {name: getattr(args, name) for name in names if name in args}
    import_modules(settings.get("imports", ()))
    result = train(
        args.algorithm, args.id, args.run_dir, args.steps, resume=args.resume, progress=args.progress, **settings
    )
    best = "" if result["best_mean"] is None else " Best evaluation: {best_mean:.2f}, at step {best_steps}."
    print(("Trained for {steps} steps." + best).format(**result))
    if "option_usage" in result:
        print("Share of the steps that each option took:", ", ".join(f"{part:.1%}" for part in result["option_usage"]))


def _flag(declared: Field[Any], settings: type[Settings]) -> dict[str, Any]:
    """A flag that is not given leaves no trace, because its default depends on the env, or on the stored run."""
    rules = declared.metadata
    usual, for_images = (settings.defaults(images)[declared.name] for images in (False, True))
    default = f"default: {usual}" + ("" if for_images == usual else f"; for images: {for_images}")
    flag = {"default": argparse.SUPPRESS, "help": rules["help"] + ("" if usual in (None, "") else f" ({default})")}
    if rules["kind"] is bool:
        return {**flag, "action": argparse.BooleanOptionalAction}
    if "choices" in rules:
        return {**flag, "choices": rules["choices"]}
    kind, metavar = {int: (int, "N"), float: (float, "X"), str: (str, "TEXT"), dict: (_json, "JSON")}[rules["kind"]]
    return {**flag, "type": kind, "metavar": metavar}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"""{text!r} is not JSON such as '{{"g": 9.8}}'""") from None
