"""Refusing a layer that plainly draws from a generator of the process or a module, and is not isolated.

Those cannot be put back: the caller draws from them too, and a search would repeat its own choices.
"""

import dis
import functools
import re
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType

from envkit.errors import SnapshotError
from envkit.introspection import reflection
from envkit.seeding.generators import KINDS

_TORCH_DRAWS = re.compile(r"rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson")


@functools.lru_cache(maxsize=512)
def refuse_global_draws(kind: type) -> None:
    """Follows the methods, less the constructor and those that render, and their own module's functions."""
    members = (member for base in kind.__mro__ for name, member in vars(base).items() if "render" not in name)
    functions = [each for each in members if type(each) is FunctionType and each.__name__ != "__init__"]
    for function in functions:
        if reflection.from_library(function):
            continue
        if name := _draw_in(function):
            raise SnapshotError(
                f"{function.__qualname__} draws from {name}, which this env shares with the process, so it would not "
                "replay. Build it with a factory, which gives it and its wrappers= their own, or draw from np_random."
            )
        named = (function.__globals__.get(name) for name in reflection.names(function.__code__))
        helpers = (each for each in named if type(each) is FunctionType and each.__globals__ is function.__globals__)
        functions += [each for each in helpers if each not in functions]


def _draw_in(function: FunctionType) -> str | None:
    """The first dotted name, such as `np.random.rand`, that leads to a generator."""
    for code in reflection.codes(function.__code__):
        value, name = None, ""
        gives_generator = any(type(keywords) is tuple and "generator" in keywords for keywords in code.co_consts)
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(value) is ModuleType:
                if value.__name__ == "torch" and _TORCH_DRAWS.fullmatch(step.argval) and not gives_generator:
                    return f"{name}.{step.argval}"
                value, name = getattr(value, step.argval, None), f"{name}.{step.argval}"
            else:
                name = step.argval if step.opname == "LOAD_GLOBAL" else ""
                value = function.__globals__.get(name)
            owner = value.__self__ if isinstance(value, MethodType | BuiltinMethodType) else value
            if issubclass(type(owner), KINDS) and not name.endswith(("seed", "state")):
                return name
    return None
