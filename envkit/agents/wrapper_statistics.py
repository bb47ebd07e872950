"""The statistics of normalisers among a run's wrappers, which belong to its policy as the weights do.

The functions for `apply` are local, so that they are sent by value and workers need not import torch.
"""

import io
import pickle
from typing import IO, Any

import numpy as np
from gymnasium.wrappers import NormalizeObservation

from envkit.introspection.layers import layers
from envkit.preprocessing.freezing import set_training
from envkit.wrappers import Normalize

Statistics = list[dict[str, Any]]  # Arrays for each normaliser, from the outside in.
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


def statistics_in_snapshot(state: IO[bytes]) -> Statistics:
    """Those of the first env in a checkpoint's `state.pkl`, the only place where envkit 0.1 kept them."""

    def saved_layers(snapshot: Any) -> Any:
        return _ArraysOnly(io.BytesIO(snapshot["states"])).load()[0]

    if (snapshot := _ArraysOnly(state).load()[1].get("envs", {})).get("version") != 2:
        return []
    found = []
    for layer in saved_layers(saved_layers(snapshot)[-1]["own"]["slots"][0]["env"]):
        if isinstance(layer["own"], dict) and "statistics" in layer["own"]:
            found.append(layer["own"]["statistics"])
        elif "obs_rms" in layer["attributes"]:
            found.append(layer["attributes"]["obs_rms"].state)
    return found


class _Inert(dict[Any, Any]):
    """Stands in for any class, function or object, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    __call__ = append = extend = __init__

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _ArraysOnly(pickle.Unpickler):
    """Builds plain values and arrays, and runs no other code."""

    persistent_load = _Inert

    def find_class(self, module: str, name: str) -> Any:
        if name == "_reconstruct":  # Its array is filled in afterwards.
            return lambda *_: np.empty(0)
        return np.dtype if (module, name) == ("numpy", "dtype") else _Inert
