"""The `envkit` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import gymnasium

import envkit
from envkit.cli.env_options import import_modules
from envkit.errors import EnvError, SnapshotError

COMMANDS = {
    "run": "play at random, and print the speed and the scores",
    "show": "print an env's wrapper stack, spaces and protocol",
    "plot": "draw learning curves from Monitor logs",
    "report": "compare methods: scores on each task, and aggregates with intervals",
    "bench": "time the back ends and installed peers side by side",
    "profile": "print the share of a step's time that each layer takes",
    "train": "train a reference agent",
    "eval": "evaluate a trained agent",
}
_SELF_EXPLAINING = (ValueError, TypeError, OSError, ImportError, EnvError, SnapshotError, gymnasium.error.Error)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status. Set ENVKIT_TRACEBACK=1 to see errors in full."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="envkit", description=envkit.__doc__)
    parser.add_argument("--version", action="version", version=f"envkit {envkit.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    try:
        for name, summary in COMMANDS.items():
            subparser = commands.add_parser(name, help=summary, description=summary)
            if words[:1] == [name]:  # Only the chosen command is loaded: some need torch or pandas.
                command = import_module(f"envkit.cli.{name}")
                command.add_arguments(subparser)
        args = parser.parse_args(words)
        if "imports" in args:
            import_modules(args.imports)
        command.run(args)
    except KeyboardInterrupt:
        print("envkit: interrupted", file=sys.stderr)
        return 130
    except Exception as error:  # Envs refuse bad arguments with errors of any type.
        if os.environ.get("ENVKIT_TRACEBACK"):
            raise
        first_line = str(error).strip().partition("\n")[0]
        if not (first_line and isinstance(error, _SELF_EXPLAINING)):
            first_line = f"{type(error).__name__}: {first_line} (set ENVKIT_TRACEBACK=1 to see where)"
        print(f"envkit: {first_line}", file=sys.stderr)
        return 1
    return 0
