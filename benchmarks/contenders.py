"""The contenders that only speed.py races."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from envkit import make_vec
from envkit.atari import find_game
from envkit.bench.contenders import stickiness
from envkit.bench.race import Contender


def first_ready(pool: Any, n: int, batch_size: int) -> Contender:
    """Any pool. A turn starts and ends with every env at rest, so that none steps on another contender's time."""

    def receive() -> np.ndarray:
        return pool.recv()[4]["env_id"]

    pool.async_reset()
    resting = [receive() for _ in range(n // batch_size)]

    def play(actions: Sequence[Any]) -> None:
        for batch in np.reshape(actions, (-1, batch_size, *np.shape(actions[0])[1:])):
            pool.send(batch, resting.pop(0) if resting else receive())
        resting.extend(receive() for _ in range(n // batch_size))

    return Contender(play, pool.close)


def emulator_limit(id: str, n: int) -> Contender:
    """Four bare `act` calls a step on every CPU: no pixels, no messages, no waiting, and nearly free resets."""
    settings = {"repeat_action_probability": stickiness(find_game(id))}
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
