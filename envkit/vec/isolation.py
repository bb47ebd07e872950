"""Building an env so that it draws from no generator that another env, or the caller, draws from too."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium
from gymnasium import Space

from envkit.checks import switch
from envkit.introspection.layers import layers
from envkit.multi.rows import as_env, inside
from envkit.seeding import Streams, generators
from envkit.seeding.attributes import copy_spaces, held_envs, values
from envkit.seeding.search import own_generators, search, shared
from envkit.seeding.streams import call_in_batch, first_branch
from envkit.vec.registry import this_process
from envkit.wrappers.isolate_rng import IsolateInVector, IsolateRNG

Env = gymnasium.Env[Any, Any]
Factory = Callable[[], Any]
_QUIET_MODULES = (
    *(f"envkit.{package}." for package in ("atari", "introspection", "make", "outcomes", "preprocessing", "wrappers")),
    *("ale_py.", "gymnasium.", "contextlib", "numpy._core._ufunc_config"),  # The last two decorate with np.errstate.
)


@dataclass(frozen=True)
class Isolation:
    """How one env gets its generators.

    Attributes:
        mode: `isolate_rng`, as `checked_mode` returns it.
        seed: That of the first reset.
        number: The env's rank or index. It tells unseeded envs apart.
        own: From `own_generators`.
        in_vector: Whether the env is one of a vector env's or a pool's.
        from_factory: Whether `make_env`, `make_vec` or `make_pool` builds it.
    """

    mode: bool | None
    seed: int | None
    number: int
    own: frozenset[int]
    in_vector: bool = True
    from_factory: bool = False
    _caller: tuple[str, int] = field(default_factory=this_process)

    def build(self, build: Callable[[], Env], sources: Any, originals: Any) -> Env:
        """Return `build()`, which is made of `sources`. Those are `originals`, or copies of them."""
        found = search([sources], follow_ids=True)
        if self.mode is False:
            self._separate_copies(shared(found, self.own).values(), originals)
            return build()
        streams = Streams(self.seed, always=self.mode is True, number=self.number if self.in_vector else None)
        streams.share(shared(found, self.own))
        env = streams.call(build)
        # An env function may import its env's module itself.
        known = {id(item.value) for item in found}
        more = [item for item in search(map(type, held_envs(env))) if id(item.value) not in known]
        streams.share(shared(more, self.own, streams.shared))
        spaces = (item for item in (*found, *more) if isinstance(item.value, Space))
        copy_spaces(env, {id(item.value) for item in spaces if item.in_code or item.value._np_random is None})
        if self.mode is None and not streams.shared and is_quiet(env):
            return env
        given = {id(item.value) for item in (*found, *more)}
        if not self.in_vector:
            return IsolateRNG(env, streams, given)
        isolated = IsolateInVector(env, streams, given)
        isolated.from_factory = self.from_factory
        return isolated

    def call(self, factory: Factory) -> Env:
        """Build with the user's own env function."""
        return self.build(lambda: as_env(factory()), factory, factory)

    def _separate_copies(self, found: Iterable[Any], originals: Any) -> None:
        """Envs share what is in the caller. A copy would repeat it, so it starts on a stream of its own."""
        kept = {id(item.value) for item in search([originals], True)} if self._caller == this_process() else set()
        for generator in found:
            if id(generator) not in kept:
                generators.reseed(generator, first_branch(generators.origin(generator), self.seed, self.number))


def checked_mode(isolate_rng: Any, threads: bool = False) -> bool | None:
    """`isolate_rng`, or False if the envs run in threads."""
    mode = None if isolate_rng is None else switch("isolate_rng", isolate_rng)
    if threads and mode:
        raise ValueError(
            "isolate_rng=True cannot work with backend='thread': np.random, random and torch belong to the process, "
            "and its envs run at the same time. Draw from the env's np_random, or use workers=n."
        )
    return False if threads else mode


def isolating(
    factories: Sequence[Factory], seeds: Sequence[int | None], isolate_rng: Any, threads: bool = False
) -> list[Factory]:
    """The env functions as shards call them. Those of `make_vec` isolate their envs themselves."""
    mode = checked_mode(isolate_rng, threads)
    own = own_generators([None if _isolates(factory) else factory for factory in factories])
    return [
        factory if _isolates(factory) else functools.partial(Isolation(mode, seed, index, own[index]).call, factory)
        for index, (factory, seed) in enumerate(zip(factories, seeds, strict=True))
    ]


def apply(env: Env, function: Callable[[Any], Any]) -> Any:
    """Call `function` on the user's env inside a shard's `env`, with that env's generators."""
    return env.streams.call_with(function, inside(env)) if type(env) is IsolateInVector else function(inside(env))


def batched(step: Callable[..., None], envs: Iterable[Env], count: int) -> Callable[..., None]:
    """`step`, which steps a shard's `count` envs. It is made cheaper if all are isolated, and enough to repay that."""
    isolated = sum(isinstance(env, IsolateInVector) and env.streams.active for env in envs)
    return functools.partial(call_in_batch, step) if isolated == count >= 10 else step


def is_quiet(env: Env) -> bool:
    """Whether all of the env's code is Gymnasium's, ALE's or envkit's, which draws only from the env's generators."""
    for layer in layers(env):
        kinds = [kind for kind in type(layer).__mro__ if kind.__module__ not in ("builtins", "typing", "abc")]
        members = (*values(layer), *(member for kind in kinds for member in vars(kind).values()))
        if not all(_home(code).startswith(_QUIET_MODULES) for code in (*kinds, *filter(callable, members))):
            return False
    return True


def _isolates(factory: Factory) -> bool:
    return isinstance(getattr(factory, "isolation", None), Isolation)


def _home(code: Any) -> str:
    """The module that defines a callable, whatever `functools.wraps` has made it claim."""
    if isinstance(code, functools.partial):
        return _home(code.func)
    if hasattr(code, "__globals__"):
        return str(code.__globals__.get("__name__"))
    if hasattr(code, "__wrapped__"):  # A static or a cached method.
        return _home(code.__wrapped__)
    return str((code if isinstance(code, type) else type(getattr(code, "__self__", code))).__module__)
