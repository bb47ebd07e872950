"""The statistics of normalisers among a run's wrappers, which belong to its policy as the weights do.

The functions for `apply` are local, so that they are sent by value and workers need not import torch.
"""

from typing import Any

import numpy as np
from gymnasium.wrappers import NormalizeObservation

from envkit.introspection.layers import layers
from envkit.preprocessing.freezing import set_training
from envkit.wrappers import Normalize

Statistics = list[dict[str, np.ndarray]]  # For each normaliser, from the outside in.
_KINDS = (Normalize, NormalizeObservation)


def read_statistics(envs: Any) -> Statistics:
    """Those of the first env."""

    def read(env: Any) -> Statistics:
        found = [layer for layer in layers(env) if isinstance(layer, _KINDS)]
        return [each.statistics if isinstance(each, Normalize) else vars(each.obs_rms) for each in found]

    return envs.apply(read, [0])[0]


def write_statistics(envs: Any, statistics: Statistics) -> None:
    """Give `statistics` to every env, and freeze them."""

    def write(env: Any) -> None:
        found = [layer for layer in layers(env) if isinstance(layer, _KINDS)]
        for each, arrays in zip(found, statistics, strict=False):  # A wrapper may be for some ranks only.
            if isinstance(each, Normalize):
                each.statistics = arrays
            else:
                vars(each.obs_rms).update({name: np.array(array) for name, array in arrays.items()})

    if statistics:
        envs.apply(write)
        set_training(envs, False)
