"""Observe the last few frames of every env."""

from typing import Any

from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from envkit.preprocessing.stacking import FrameStacker
from envkit.vec.wrappers.base import VecWrapper


class VecFrameStack(VecWrapper, RecordConstructorArgs):
    """Observes each env's last `k` frames, oldest first, as `FrameStack` around each env would.

    Args:
        envs: Any vector env that observes what `FrameStack` takes. Each part of a Dict or Tuple is stacked.
        k: Frames in a stack.
        axis: None for a new axis after the batch axis, or an axis of one env's frame along which frames are joined.
        padding: What stands in for frames from before the episode: its first frame ("reset") or zeros ("zero").
    """

    _needs_arrays = _reuses_no_array = True

    def __init__(self, envs: VectorEnv, k: int = 4, axis: int | None = None, padding: str = "reset") -> None:
        RecordConstructorArgs.__init__(self, k=k, axis=axis, padding=padding)
        super().__init__(envs)
        self._stacker = FrameStacker(envs.single_observation_space, k, axis, padding, n=self.num_envs)
        self.single_observation_space = self._stacker.space
        self.observation_space = batch_space(self._stacker.space, self.num_envs)

    def _after_either(self, *result: Any) -> Any:
        outcome, stacker, lasts = self._outcome(result), self._stacker, {}
        for index, frame in outcome.hidden_observations.items():
            if not outcome.failed[index]:  # A failed step repeats a frame that is in the stack already.
                stacker.push(frame, index)
            lasts[index] = stacker.stacked(frame, index)
        new = outcome.moved & ~outcome.failed
        stacker.push(outcome.observations, ... if new.all() else new)
        if outcome.began.any():
            stacker.reset(outcome.observations, outcome.began)
        return outcome.changed(stacker.stacked(outcome.observations), lasts)

    def envkit_snapshot(self) -> Any:
        """The stacks."""
        return self._stacker.stacked()

    def envkit_restore(self, state: Any) -> None:
        """Take over the saved stacks."""
        self._stacker.load(state)
