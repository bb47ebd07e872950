"""The keyword arguments and the result of `train`, for editors and type checkers."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class AgentSummary(TypedDict, total=False):
    option_usage: list[float]


class TrainResult(AgentSummary):
    steps: int
    best_mean: float | None
    best_steps: int | None


class TrainSettings(TypedDict, total=False):
    """The fields of every algorithm's `Settings`, which hold their meanings and defaults."""

    seed: int
    n_envs: int
    backend: str
    atari: str
    max_episode_steps: int | None
    env_kwargs: dict[str, Any] | None
    imports: Sequence[str]
    wrappers: Sequence[str | Mapping[str, Any]]
    normalize: bool
    gamma: float
    hidden: int
    learning_rate: float
    decay_steps: int
    max_grad_norm: float
    hold_noise: float
    hold_steps: int
    device: str
    threads: int
    log_every: int
    eval_every: int
    eval_episodes: int
    eval_max_steps: int
    checkpoint_seconds: float
    batch_size: int
    # Actor-critics
    rollout_steps: int
    value_weight: float
    entropy_weight: float
    gae_lambda: float
    # acktr
    trust_region: float
    damping: float
    invert_every: int
    # ppo, ppoc, gail and vail
    epochs: int
    clip: float
    # ppoc
    options: int
    deliberation_cost: float
    option_entropy_weight: float
    # dqn
    replay_size: int
    warmup_steps: int
    train_every: int
    target_every: int
    n_step: int
    explore_steps: int
    final_epsilon: float
    huber: float
    double: bool
    dueling: bool
    prioritized: bool
    priority_exponent: float
    importance_exponent: float
    # bc, gail and vail
    demos: str | os.PathLike[str]
    discriminator_steps: int
    reward: Literal["auto", "positive", "negative"]
    bottleneck: bool
    information: float
    dual_rate: float
