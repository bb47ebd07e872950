"""RLlib."""

import inspect
import itertools
import multiprocessing
import os
import traceback
from collections import Counter
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.tune.registry import register_env

from envkit.checks import whole_number
from envkit.logs.episodes import set_aside
from envkit.make import make_env
from envkit.make.ids import EnvIds, is_list, resolve
from envkit.make.options import EnvOptions, Folder
from envkit.make.recipe import recipes

_EVALUATION_RANKS = 1_000_000
_LOCAL_RANKS = 500_000
_RANKS_OF_AN_UNKNOWN_RUNNER = 1000
# Names follow the order of the calls, so that a script that is run again finds the env of its checkpoints.
_NUMBERS = itertools.count()


def register(id: EnvIds, seed: int | None, log_dir: Folder, start_rank: int, options: EnvOptions) -> str:
    """Check the arguments here, where an error is easy to read, and register the function that builds each env."""
    recipes(id, seed, [whole_number("start_rank", start_rank, 0)], log_dir, options)
    # Runners have working folders of their own. Each expands ~ on its own machine.
    folder = log_dir if log_dir is None or str(log_dir).startswith("~") else os.path.abspath(log_dir)
    id, built = _portable(id), Counter[int]()  # RLlib unpickles a fresh count each time that a runner builds its envs.

    def create(context: EnvContext) -> gymnasium.Env:
        if not isinstance(context, EnvContext):
            raise ValueError("to_rllib builds single envs. Set RLlib's gym_env_vectorize_mode to 'sync' or 'async'.")
        # The context says neither how many envs a runner has, nor whether it evaluates.
        config = _runner_config()
        size = _RANKS_OF_AN_UNKNOWN_RUNNER if config is None else config.num_envs_per_env_runner
        evaluates, runner = config is not None and config.in_evaluation, context.worker_index or 0
        first = (runner - 1) * size if runner else _LOCAL_RANKS * bool(context.num_workers)
        rank = start_rank + _EVALUATION_RANKS * evaluates + first + _index(context, built) % size
        kwargs, own = options.get("env_kwargs"), options.copy()
        own["env_kwargs"] = {**((kwargs(rank) if callable(kwargs) else kwargs) or {}), **context}
        logs = os.path.join(folder, "evaluation") if folder and evaluates else folder
        return _RunnerEnv(make_env(id, seed, rank, logs, **own), seed, rank)

    register_env(name := f"envkit-{next(_NUMBERS)}", create)
    return name


def _portable(id: Any) -> Any:
    """Look ids up now, since runners do not see what the script registered."""
    if is_list(id):
        return [_portable(one) for one in id]
    source = resolve(id)
    return source if isinstance(source, gymnasium.envs.registration.EnvSpec) else id


def _index(context: EnvContext, built: Counter[int]) -> int:
    """The env's place in its runner. RLlib's new API stack leaves `vector_index` at 0."""
    process, _, number = multiprocessing.current_process().name.rpartition("-")
    if process == "Worker<AsyncVectorEnv>":  # Each has a copy of the count.
        return int(number)
    built[context.worker_index] += 1
    return context.vector_index or built[context.worker_index] - 1


def _runner_config() -> Any:
    """The config of the env runner that is calling, if one is."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((caller.config for caller in callers if isinstance(caller, EnvRunner)), None)


class _RunnerEnv(gymnasium.Wrapper):
    """Keeps each env's stream its own, and its info keys out of the way of the masks that RLlib drops."""

    def __init__(self, env: gymnasium.Env, seed: int | None, rank: int) -> None:
        super().__init__(env)
        self._seed, self._rank = seed, rank

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # RLlib gives env i of runner w the seed s + w + i, so that neighbouring runners would share streams.
        if seed is not None and self._seed is not None:
            seed = np.random.SeedSequence((self._seed, seed), spawn_key=(self._rank,)).generate_state(1).item()
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, _without_underscores(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, _without_underscores(info)


def _without_underscores(info: Mapping[str, Any]) -> dict[str, Any]:
    info = {key: _without_underscores(value) if isinstance(value, dict) else value for key, value in info.items()}
    for key in [key for key in info if isinstance(key, str) and key.startswith("_")]:
        info = set_aside(info, key)
    return info
