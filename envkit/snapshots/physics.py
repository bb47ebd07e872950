"""The state of a MuJoCo simulation, inside Gymnasium's envs and dm_control's."""

from __future__ import annotations

import copy
import pickle
import zlib
from typing import Any

import mujoco
import numpy as np

from envkit.errors import SnapshotError
from envkit.snapshots import memory
from envkit.snapshots.savers import Saver

_VISUAL = ("global_", "quality", "headlight", "map", "scale", "rgba")


class MujocoSaver(Saver):
    """Saves all of `data`, and the model.

    MuJoCo's integration state is not enough. Envs read derived values, such as Ant's body position, that are left
    from before the last integration and cannot be computed again. The model may have been randomised.
    """

    resources: tuple[str, ...] = ("model", "data", "mujoco_renderer")

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.ignored |= {"fullpath", "width", "height", "camera_id", "camera_name"}
        self.ignored |= {"default_camera_config", "max_geom", "visual_options"}
        self._model, self._data = (getattr(part, "ptr", part) for part in (layer.model, layer.data))

    def facts(self) -> dict[str, Any]:
        model = self._model
        return {
            "MuJoCo version": mujoco.__version__,
            "model": (model.names, model.nq, model.nv, model.nu, model.nbuffer, model.narena),
        }

    def memory(self) -> dict[str, np.ndarray]:
        structs = {"data": self._data, "model": self._model, "opt": self._model.opt}
        return {f"{part}.{name}": a for part, struct in structs.items() for name, a in memory.arrays(struct).items()}

    def anchors(self) -> dict[str, Any]:
        return super().anchors() | {"MjModel": self._model, "MjData": self._data}

    def check(self, saved: dict[str, Any]) -> None:
        saved["own"] = data = pickle.loads(zlib.decompress(saved["own"]))
        if _differing(self._model, data.model):
            _copy_model(trial := copy.copy(self._model), data.model)
            if names := _differing(trial, data.model):
                raise SnapshotError(
                    f"The snapshot's MuJoCo model has another {names[0]}, which cannot be set. Build the env as it "
                    "was built when the snapshot was taken."
                )

    def _save_own(self) -> bytes:
        super()._save_own()
        return zlib.compress(pickle.dumps(self._data, 4), 1)  # It includes its model, which is mostly texture.

    def _restore_own(self, own: Any) -> None:
        # In place, because renderers and wrappers hold on to the model and the data.
        _copy_model(self._model, own.model)
        mujoco.mj_copyData(self._data, self._model, own)


class PhysicsSaver(MujocoSaver):
    """The same for dm_control's `Physics`."""

    resources = ("model", "data", "_data", "_named", "_contexts", "_contexts_lock", "_warnings")

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.ignored |= {"_warnings_before", "_new_warnings"}  # Scratch space.


def _copy_model(model: Any, source: Any) -> None:
    _copy_fields(model, source)
    if _differing(model, source):
        # Some derived numbers can be set in no other way. The arrays that this derives may not be the source's.
        mujoco.mj_setConst(model, mujoco.MjData(model))
        _copy_fields(model, source)


def _copy_fields(model: Any, source: Any) -> None:
    for name, value in memory.arrays(source).items():
        if value.flags.writeable:
            getattr(model, name)[...] = value
    for name in _differing(model, source):  # Only those, because setting a flag also sets its count.
        if getattr(type(model), name).fset:
            setattr(model, name, getattr(source, name))
    parts = [(model.opt, source.opt), (model.stat, source.stat)]
    for new, old in parts + [(getattr(model.vis, name), getattr(source.vis, name)) for name in _VISUAL]:
        for name, value in memory.fields(old).items():
            setattr(new, name, value)


def _numbers(model: Any) -> dict[str, Any]:
    found = memory.fields(model)
    return {name: value for name, value in found.items() if isinstance(value, (int, float)) and name != "signature"}


def _differing(model: Any, source: Any) -> list[str]:
    return [name for name, value in _numbers(source).items() if getattr(model, name) != value]
