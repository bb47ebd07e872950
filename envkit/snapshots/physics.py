"""The state of a MuJoCo env."""

from __future__ import annotations

import pickle
import zlib
from typing import Any

import mujoco
import numpy as np

from envkit.snapshots.savers import Saver


class MujocoSaver(Saver):
    """Saves all of `data`, and the model.

    MuJoCo's integration state is not enough. Envs read derived values, such as Ant's body position, that are left
    from before the last integration and cannot be computed again. The model may have been randomised.
    """

    resources = ("model", "data", "mujoco_renderer")

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.ignored |= {"fullpath", "width", "height", "camera_id", "camera_name"}
        self.ignored |= {"default_camera_config", "max_geom", "visual_options"}

    def facts(self) -> dict[str, Any]:
        model = self.layer.model
        return {
            "MuJoCo version": mujoco.__version__,
            "model": (model.names, model.nq, model.nv, model.nu, model.nbuffer, model.narena),
        }

    def memory(self) -> dict[str, np.ndarray]:
        return {
            f"{part}.{name}": value
            for part in ("data", "model")
            for name, value in _fields(getattr(self.layer, part)).items()
            if isinstance(value, np.ndarray)
        }

    def _save_own(self) -> bytes:
        super()._save_own()
        return zlib.compress(pickle.dumps(self.layer.data, 4), 1)  # It includes its model, which is mostly texture.

    def _restore_own(self, own: bytes) -> None:
        # In place, because renderers and wrappers hold on to the model and the data.
        model, data = self.layer.model, pickle.loads(zlib.decompress(own))
        for name, value in _fields(data.model).items():
            if isinstance(value, np.ndarray) and value.flags.writeable:
                getattr(model, name)[...] = value
        for part in ("opt", "stat"):
            for name, value in _fields(getattr(data.model, part)).items():
                setattr(getattr(model, part), name, value)
        mujoco.mj_copyData(self.layer.data, model, data)


def _fields(struct: Any) -> dict[str, Any]:
    names = [name for name, kind in vars(type(struct)).items() if isinstance(kind, property) and name[0] != "_"]
    return {name: getattr(struct, name) for name in names}
