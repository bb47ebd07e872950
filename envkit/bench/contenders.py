"""envkit and its peers, each set up for the same work.

Peers run with their own defaults, except where a setting makes the work equal. A peer that is not installed raises
ImportError, and one that has no such env raises LookupError.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from envkit import atari
from envkit.bench.race import Contender
from envkit.make import make_vec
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


def first_ready(pool: Any, n: int, batch_size: int) -> Contender:
    """Any pool. A turn starts and ends with every env at rest, so that none steps on another contender's time."""

    def receive() -> np.ndarray:
        return pool.recv()[4]["env_id"]

    pool.async_reset()
    resting = [receive() for _ in range(n // batch_size)]

    def play(actions: Sequence[Any]) -> None:
        for batch in np.reshape(actions, (-1, batch_size)):
            pool.send(batch, resting.pop(0) if resting else receive())
        resting.extend(receive() for _ in range(n // batch_size))

    return Contender(play, pool.close)


def gymnasium_envs(id: str, n: int, asynchronous: bool) -> Any:
    """Gymnasium's own vector env, with its own wrappers for the `gymnasium` protocol on Atari."""
    source = resolve(id)
    build = functools.partial(_gymnasium_env, source)
    if asynchronous:
        return gymnasium.vector.AsyncVectorEnv([build] * n)
    return gymnasium.vector.SyncVectorEnv([build] * n)


def sb3_envs(id: str, n: int) -> Any:
    """Stable-Baselines3's pipeline for the `deepmind` protocol, in its `SubprocVecEnv`."""
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack

    build = functools.partial(_console, _game(id))
    return VecFrameStack(make_atari_env(build, n, seed=0, vec_env_cls=SubprocVecEnv), 4)


def ale_envs(id: str, n: int, **options: Any) -> Any:
    """ale-py's C++ vector env, set as near as it goes to the `gymnasium` protocol."""
    from ale_py.vector_env import AtariVectorEnv

    game = _game(id)
    options |= {"use_fire_reset": False, "reward_clipping": False, "repeat_action_probability": _stickiness(game)}
    return AtariVectorEnv(game.spec.kwargs["game"], n, **options)


def envpool_envs(id: str, n: int, **options: Any) -> Any:
    """EnvPool's C++ env of that name. On Atari it is set as near as it goes to the `gymnasium` protocol."""
    import envpool

    if (game := atari.find_game(id)) is not None:
        id = game.spec.kwargs["game"].title().replace("_", "") + "-v5"
        options |= {"use_fire_reset": False, "reward_clip": False, "repeat_action_probability": _stickiness(game)}
    if id not in envpool.list_all_envs():
        raise LookupError(f"EnvPool has no {id}")
    return envpool.make_gymnasium(id, num_envs=n, **options)


def emulator_limit(id: str, n: int) -> Contender:
    """Four bare `act` calls a step on every CPU: no pixels, no messages, no waiting, and nearly free resets."""
    game = _game(id)
    settings = {"repeat_action_probability": _stickiness(game)}
    envs = make_vec(id, n, seed=0, backend="subproc", atari="raw", monitor=False, env_kwargs=settings)

    def play(actions: Sequence[Any]) -> None:
        """Each worker plays a whole turn of one env and then of the next."""
        batch = np.array(actions)
        envs.set_attr("script", [batch[:, index] for index in range(envs.num_envs)])
        envs.apply(lambda env: _emulate(env.get_wrapper_attr("script"), env))

    envs.apply(lambda env: setattr(env, "script", ()))
    envs.reset()
    return Contender(play, envs.close)


def _emulate(actions: np.ndarray, env: Any) -> None:
    console = env.unwrapped
    ale = console.ale
    if not hasattr(console, "start"):
        console.start = ale.cloneState()
    act, legal = ale.act, ale.getMinimalActionSet()
    for action in [legal[number] for number in actions]:
        act(action), act(action), act(action), act(action)
        if ale.game_over():
            ale.restoreState(console.start)


def _game(id: str) -> atari.Game:
    if (game := atari.find_game(id)) is None:
        raise LookupError(f"{id} is not an Atari game")
    return game


def _stickiness(game: atari.Game) -> float:
    return 0.0 if game.bare else game.spec.kwargs["repeat_action_probability"]


def _console(game: atari.Game, **options: Any) -> gymnasium.Env[Any, Any]:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gymnasium.make(game.spec, frameskip=1, repeat_action_probability=_stickiness(game), **options)


def _gymnasium_env(source: Any) -> gymnasium.Env[Any, Any]:
    if not isinstance(source, atari.Game):
        return gymnasium.make(source)
    frames = gymnasium.wrappers.AtariPreprocessing(_console(source, obs_type="grayscale"))
    return gymnasium.wrappers.FrameStackObservation(frames, 4)
