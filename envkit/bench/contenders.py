"""envkit and its peers, each set up for the same work.

Peers run with their own defaults, except where a setting makes the work equal. A peer that is not installed raises
ImportError, and one that has no such env raises LookupError.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from envkit import atari
from envkit.bench.race import Contender
from envkit.make.ids import resolve


def lock_step(envs: Any, think: Callable[[Any], Any] | None = None) -> Contender:
    """Any vector env. `think` is given each batch of observations, as a policy would be."""
    envs.reset()

    def play(actions: Sequence[Any]) -> None:
        for batch in actions:
            observations = envs.step(batch)[0]
            if think is not None:
                think(observations)

    return Contender(play, envs.close)


def gymnasium_envs(id: str, n: int, asynchronous: bool) -> Any:
    """Gymnasium's own vector env, with its own wrappers for the `gymnasium` protocol on Atari."""
    kind = gymnasium.vector.AsyncVectorEnv if asynchronous else gymnasium.vector.SyncVectorEnv
    return kind([functools.partial(_gymnasium_env, resolve(id))] * n)


def sb3_envs(id: str, n: int) -> Any:
    """Stable-Baselines3's pipeline for the `deepmind` protocol, in its `SubprocVecEnv`."""
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    build = functools.partial(_console, resolve(id))
    return VecFrameStack(make_atari_env(build, n, seed=0, vec_env_cls=SubprocVecEnv), 4)


def ale_envs(id: str, n: int, **options: Any) -> Any:
    """ale-py's C++ vector env, set as near as it goes to the `gymnasium` protocol."""
    from ale_py.vector_env import AtariVectorEnv

    game: Any = resolve(id)
    options |= {"use_fire_reset": False, "reward_clipping": False, "repeat_action_probability": stickiness(game)}
    return AtariVectorEnv(game.spec.kwargs["game"], n, **options)


def envpool_envs(id: str, n: int, **options: Any) -> Any:
    """EnvPool's C++ env of that name. On Atari it is set as near as it goes to the `gymnasium` protocol."""
    import envpool

    if (game := atari.find_game(id)) is not None:
        id = game.spec.kwargs["game"].title().replace("_", "") + "-v5"
        options |= {"use_fire_reset": False, "reward_clip": False, "repeat_action_probability": stickiness(game)}
    if id not in envpool.list_all_envs():
        raise LookupError(f"EnvPool has no {id}")
    return envpool.make_gymnasium(id, num_envs=n, **options)


def stickiness(game: atari.Game) -> float:
    """The chance of a repeated action that envkit gives this id."""
    return 0.0 if game.bare else game.spec.kwargs["repeat_action_probability"]


def _console(game: Any, **options: Any) -> gymnasium.Env[Any, Any]:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gymnasium.make(game.spec, frameskip=1, repeat_action_probability=stickiness(game), **options)


def _gymnasium_env(source: Any) -> gymnasium.Env[Any, Any]:
    if not isinstance(source, atari.Game):
        return gymnasium.make(source)
    frames = gymnasium.wrappers.AtariPreprocessing(_console(source, obs_type="grayscale"))
    return gymnasium.wrappers.FrameStackObservation(frames, 4)
