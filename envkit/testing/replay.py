"""One call that checks an env's snapshots."""

import pickle
from collections.abc import Callable, Collection
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.checks import whole_number
from envkit.errors import SnapshotError
from envkit.snapshots import restore, snapshot
from envkit.testing._search import MOST_STEPS, STEP, ContractError, Results, built, difference_of_results, ended, listed


class _Refused(ContractError, SnapshotError):
    """Caught as a failed check, or as the error that `snapshot` or `restore` raised."""


def check_snapshot(
    make: Callable[[], gymnasium.Env | VectorEnv], steps: int = 200, *, ignore_info: Collection[str] = ()
) -> None:
    """Check that an env goes on exactly from its snapshots.

    This plays `make()` with random actions and takes snapshots along the way. Each is pickled and restored into a
    new `make()`, and the first also into the env that played. The rest of the run, with its resets, must then repeat
    bit for bit. Only state that affects the results within `steps` can show. Hypothesis is not needed.

    Args:
        make: Builds a new env or vector env.
        steps: The length of the run. Let it span a few episodes.
        ignore_info: Info keys that may differ. The wall-clock `info["episode"]["t"]` always may.

    Raises:
        ContractError: A replay differs. The message gives the step and the first value that differs. If a snapshot
            is refused, the error is a `SnapshotError` as well.
    """
    steps, ignore = whole_number("steps", steps, maximum=MOST_STEPS), listed(ignore_info)
    build = partial(built, "make", make, gymnasium.Env | VectorEnv, "a gymnasium.Env or a VectorEnv")
    try:
        with build() as env:
            states, run = _record(env, steps)
            for start, state in states.items():
                with build() as new:
                    if new is env:
                        raise TypeError(f"make must build a new env each time, but it returned {env!r:.80} again.")
                    _replay(new, "a new env", state, start, run, ignore)
            _replay(env, "the env that it was taken from", states[0], 0, run, ignore)
    except SnapshotError as error:
        raise _Refused(f"The snapshot was refused. {error}", "snapshot") from error


def _record(env: Any, steps: int) -> tuple[dict[int, bytes], list[Results]]:
    """Snapshots by the number of steps before them, and each step's results."""
    actions = deepcopy(env.action_space)  # The env may sample from its own.
    actions.seed(0)
    env.reset(seed=0)
    moments = {0, 1, *np.random.default_rng(0).integers(steps, size=4).tolist()}
    states, run = {}, []
    for step in range(steps):
        if step in moments:
            states[step] = pickle.dumps(snapshot(env))
        run.append(_step(env, actions.sample()))
    return states, run


def _replay(env: Any, which: str, state: bytes, start: int, run: list[Results], ignore: list[str]) -> None:
    restore(env, pickle.loads(state))
    what = f"The snapshot from after step {start}, restored into {which},"
    advice = "Some state is outside the env's attributes, or missing from its envkit_snapshot."
    for step, expected in enumerate(run[start:], start + 1):
        try:
            found = _step(env, expected["action"])
        except Exception as error:
            raise ContractError(f"{what} raised {error!r} at step {step}. {advice}", "snapshot") from error
        if text := difference_of_results(expected, found, ignore):
            message = f"{what} does not replay. Between the first run and the replay, at step {step}, {text}."
            raise ContractError(f"{message} {advice}", "snapshot")


def _step(env: Any, action: Any) -> Results:
    """A copy of one step's results, and of those of the reset that it calls for."""
    results = dict(zip(STEP, deepcopy(env.step(deepcopy(action))), strict=True), action=action)
    done, is_vector = ended(results), isinstance(env, VectorEnv)
    if done.any() and (not is_vector or env.metadata.get("autoreset_mode") == AutoresetMode.DISABLED):
        reset = env.reset(options={"reset_mask": done}) if is_vector else env.reset()
        results["the next reset's observation"], results["the next reset's info"] = deepcopy(reset)
    return results
