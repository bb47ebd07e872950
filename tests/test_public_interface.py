"""Pins public names, signatures and flags. A release may add to them, and must change none.

After adding one, run `python -m tests.test_public_interface`. In the diff of the pinned file, a line may only
appear, or gain optional parameters at its end.
"""

import argparse
import inspect
import re
from importlib import import_module
from pathlib import Path

import gymnasium

from envkit.cli import COMMANDS

PINNED = Path(__file__).with_name("public_interface.txt")
INHERITED = set(dir(gymnasium.Wrapper))
PACKAGES = (
    "adapters",
    "agents",
    "atari",
    "logs",
    "multi",
    "reports",
    "rollout",
    "snapshots",
    "testing",
    "vec",
    "wrappers",
)
MODULES = ["envkit", *(f"envkit.{name}" for name in PACKAGES), "envkit.testing.strategies"]


def public_objects():
    modules = map(import_module, MODULES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature([p for p in parameters if p.name != "self"])))


def is_ours(value):
    return getattr(value, "__module__", "").startswith("envkit")


def flags(command, parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                yield from flags(f"{command} {name}", subparser)
        else:
            default = "" if action.default in (None, argparse.SUPPRESS) else f" default={action.default!r}"
            yield f"{command} {'/'.join(action.option_strings) or action.dest}{default}"


def interface():
    for name, value in public_objects().items():
        is_plain_error = inspect.isclass(value) and value.__init__ in (RuntimeError.__init__, OSError.__init__)
        yield name + (signature(value) if callable(value) and is_ours(value) and not is_plain_error else "")
        if inspect.isclass(value):
            members = {key for base in value.__mro__ if is_ours(base) for key in vars(base) if key[0] != "_"}
            for key in sorted(members - INHERITED if issubclass(value, gymnasium.Wrapper) else members):
                member = getattr(value, key)
                yield f"{name}.{key}" + (signature(member) if inspect.isroutine(member) and is_ours(member) else "")
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"envkit.cli.{command}").add_arguments(parser)
        yield from flags(f"envkit {command}", parser)


def test_the_interface_is_the_pinned_one():
    assert list(interface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n")
