"""Step a vector env with PyTorch tensors."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector import VectorEnv

from envkit.extras import require
from envkit.vec.wrappers.base import VecWrapper

if TYPE_CHECKING:
    import torch


class VecToTorch(VecWrapper):
    """Takes actions as tensors, and returns observations, rewards and the two flags as tensors on `device`.

    Dict and Tuple spaces give dicts and tuples of tensors, and each entry of `infos["final_obs"]` is converted as an
    observation is. Observations keep their dtype, and rewards become float32. Text and the other infos stay as they
    are, so `finished_episodes` works. Put this wrapper outside the others.

    On the CPU a tensor shares memory with the array that the envs returned, so with `copy=False` it holds only until
    the next step. For CUDA, results go through pinned memory without blocking.

    Args:
        envs: Any vector env, in any autoreset mode.
        device: Where the results go, kept as `device`. Actions may be on any device, and may require gradients.
    """

    _needs_arrays = True
    envkit_ignores = ("device", "exact_rewards", "_torch", "_on_cpu")

    def __init__(self, envs: VectorEnv, device: "str | torch.device" = "cpu") -> None:
        super().__init__(envs)
        self._torch = require("torch", "agents")
        try:
            self.device: torch.device = self._torch.empty(0, device=self._torch.device(device)).device
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            cause = str(error).partition("\n")[0]
            raise ValueError(f"device={device!r} cannot be used with this PyTorch: {cause}") from None
        self._on_cpu = self.device.type == "cpu"
        self.exact_rewards: np.ndarray | None = None  # Before rounding, for `evaluate`.

    def state(self) -> Any:
        """Return each multi-agent env's global state, as tensors."""
        return self.to_tensors(super().state())

    def _after_either(self, *result: Any) -> Any:
        observations, *columns, infos = result
        if columns:
            self.exact_rewards, columns[0] = columns[0], np.asarray(columns[0], np.float32)
        if "final_obs" in infos:
            outcome = self._outcome(result)
            infos = outcome.changed(observations, self.to_tensors(outcome.hidden_observations))[-1]
        return self.to_tensors(observations), *map(self.to_tensors, columns), infos

    def _before_step(self, actions: Any) -> Any:
        return self.to_arrays(actions)

    def to_tensors(self, value: Any) -> Any:
        """Return `value` with a tensor for each array or number in it."""
        if not isinstance(value, np.ndarray):
            if isinstance(value, (np.number, np.bool_, int, float)):
                return self.to_tensors(np.array(value))
            return _mapped(self.to_tensors, value)
        try:
            tensor = self._torch.from_numpy(value if value.flags.writeable else value.copy())
        except ValueError:  # A flipped view, such as BGR to RGB: tensors have no negative strides.
            tensor = self._torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        except TypeError:  # Strings or objects.
            return value
        if self._on_cpu:
            return tensor
        if self.device.type == "cuda":  # PyTorch reuses a pinned block only once the copy from it has finished.
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def to_arrays(self, value: Any) -> Any:
        """Return `value` with an array for each tensor in it."""
        if not isinstance(value, self._torch.Tensor):
            return _mapped(self.to_arrays, value)
        return (value.float() if value.dtype is self._torch.bfloat16 else value).numpy(force=True)


def _mapped(convert: Any, value: Any) -> Any:
    """Return a dict, tuple or list with each part converted. Any other value is returned as it is."""
    if isinstance(value, Mapping):
        return {key: convert(part) for key, part in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # A Graph space's value.
        return type(value)(*map(convert, value))
    return type(value)(map(convert, value)) if isinstance(value, (tuple, list)) else value
