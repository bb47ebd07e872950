"""What envkit's wrappers have in common."""

from typing import Any

import gymnasium
from gymnasium.utils import RecordConstructorArgs

from envkit.introspection.layers import layers
from envkit.logs.episodes import set_aside
from envkit.outcomes.scoring import is_report
from envkit.preprocessing.freezing import TrainingSwitch


class Wrapper(TrainingSwitch, gymnasium.Wrapper, RecordConstructorArgs):
    """Records `arguments`, so that `env.spec` rebuilds the wrapper, and passes `training` on to normalisers."""

    def __init__(self, env: gymnasium.Env, **arguments: Any) -> None:
        RecordConstructorArgs.__init__(self, **arguments)
        gymnasium.Wrapper.__init__(self, env)


def keep_report(dropped: dict[str, Any], info: dict[str, Any]) -> dict[str, Any]:
    """Return `info` with a Monitor's report from `dropped`, the info of a game that ended inside a reset."""
    report = dropped.get("episode")
    if not _timed_report(report):
        return info
    return {**(info if _timed_report(info.get("episode")) else set_aside(info)), "episode": report}


def _timed_report(value: Any) -> bool:
    return is_report(value) and "t" in value


def step_limit(env: gymnasium.Env) -> int | None:
    """Return the shortest limit on steps in the stack: a TimeLimit's, Gymnasium's or ours, or an Atari protocol's."""
    stack = layers(env)
    limits = [layer._max_episode_steps for layer in stack if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    limits += [layer.max_episode_steps for layer in stack if hasattr(layer, "remove_step_limit")]
    return min((limit for limit in limits if limit is not None), default=None)
