"""Returns and advantages, as pure functions of arrays whose first axis is time.

Row `t` describes one transition: the action taken in observation `t` paid `rewards[t]` and led to an observation
worth `next_values[t]`. Where an episode ended, that is its final observation, not the next episode's first.
"""

import numpy as np


def gae(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    gamma: float,
    lam: float,
) -> np.ndarray:
    """Generalised advantage estimates.

    A termination has no future, even when it is also a truncation. A truncation and the last row bootstrap from
    `next_values`. Nothing flows back across either kind of ending.
    """
    advantages = rewards + gamma * np.where(terminated, 0.0, next_values) - values
    carried = gamma * lam * ~(terminated | truncated)
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += carried[t] * advantages[t + 1]
    return advantages


def discounted_returns(
    rewards: np.ndarray, next_values: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, gamma: float
) -> np.ndarray:
    """Discounted sums of rewards to each episode's end. `next_values` counts only at truncations and the last row."""
    cut = truncated.copy()
    cut[-1] = True
    return gae(rewards, np.zeros_like(rewards), np.where(cut, next_values, 0.0), terminated, truncated, gamma, 1.0)
