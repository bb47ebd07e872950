"""Refusing a layer that plainly draws from a generator of the process or a module, and is not isolated.

Those cannot be put back: the caller draws from them too, and a search would repeat its own choices.
"""

import dis
import functools
import re
from itertools import takewhile
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType

from envkit.errors import SnapshotError
from envkit.introspection import reflection
from envkit.seeding.generators import KINDS

_RENDERS = re.compile(r"(^|_)render")  # Such a method counts only if another one names it.
_TORCH_DRAWS = re.compile(r"rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson")


@functools.lru_cache(maxsize=512)
def refuse_global_draws(kind: type) -> None:
    """Follows the methods and their own module's functions. Hooks answer for their class and its bases."""
    bases = takewhile(lambda base: "envkit_snapshot" not in vars(base), kind.__mro__)
    methods = [method for method in reflection.methods(bases) if method.__name__ != "__init__"]
    functions = [method for method in methods if not _RENDERS.search(method.__name__)]
    for function in functions:
        if reflection.from_library(function):
            continue
        if name := _draw_in(function):
            raise SnapshotError(
                f"{function.__qualname__} draws from {name}, which this env shares with the process, so it would not "
                "replay. Build it with a factory, which gives it and its wrappers= their own, or draw from np_random."
            )
        code, module = function.__code__, function.__module__
        named = map(function.__globals__.get, sorted(reflection.operands(code, "LOAD_GLOBAL")))
        held = (*named, *reflection.closed_over(function).values())
        helpers = [each for each in held if type(each) is FunctionType and each.__module__ == module]
        helpers += [method for method in methods if method.__name__ in reflection.names(code)]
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
