"""The state of a MuJoCo simulation, inside Gymnasium's envs and dm_control's."""

import copy
import ctypes
import pickle
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from envkit.errors import SnapshotError
from envkit.snapshots import memory, sparse
from envkit.snapshots.notes import notes_on
from envkit.snapshots.savers import Saver

_VISUAL = ("global_", "quality", "headlight", "map", "scale", "rgba")
_MOST_BYTES = 2**25  # Of the serialised states that one env keeps live copies of.


class MujocoSaver(Saver):
    """Saves all of `data`, and the model.

    MuJoCo's integration state is not enough. Envs read derived values, such as Ant's body position, that are left
    from before the last integration and cannot be computed again. The model may have been randomised.

    What is stored is MuJoCo's own serialisation, which starts with the model. That part is mostly texture, and is
    compressed again only when it changes. The rest is mostly zeros, which are left out.

    MuJoCo is slow to parse that, so the states last used are also kept as live copies. There is only one until a
    state has had to be parsed again, so only an env that is searched holds many.
    """

    resources: tuple[str, ...] = ("model", "data", "mujoco_renderer")
    ignores: tuple[str, ...] = (
        *("fullpath", "width", "height", "camera_id", "camera_name"),
        *("default_camera_config", "max_geom", "visual_options"),
    )

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self._model, self._data = (getattr(part, "ptr", part) for part in (layer.model, layer.data))
        self._notes = notes_on(self._data)
        self._copies: dict[sparse.Packed, Any] = self._notes.setdefault("copies", {})  # The least recent first.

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
        own, notes = saved["own"], self._notes
        if isinstance(own, bytes):  # Formats 1 and 2.
            data = pickle.loads(zlib.decompress(own))
        else:
            if own["model"] != notes.get("compressed"):
                notes.update(compressed=own["model"], model=zlib.decompress(own["model"]))
            same_model = notes["model"].endswith(_binary(self._model))
            if not (same_model and own["data"] in self._copies):
                data = mujoco.MjData.__new__(mujoco.MjData)
                data.__setstate__(notes["model"] + sparse.unpack(own["data"]).data)
                if same_model:
                    self._keep(own["data"], data, parsed=True)
            if same_model:
                data = self._copies[own["data"]] = self._copies.pop(own["data"])
                saved["own"] = None, data
                return
        if _differing(self._model, data.model):
            _copy_model(trial := copy.copy(self._model), data.model)
            if names := _differing(trial, data.model):
                raise SnapshotError(
                    f"The snapshot's MuJoCo model has another {names[0]}, which cannot be set. Build the env as it "
                    "was built when the snapshot was taken."
                )
        saved["own"] = data.model, data

    def _save_own(self) -> dict[str, Any]:
        whole, notes = self._data.__getstate__(), self._notes
        if "model" not in notes or not whole.startswith(notes["model"]):
            model = _binary(self._model)
            start = whole[: whole.find(model) + len(model)]
            notes.update(model=start, compressed=zlib.compress(start, 1))
        packed = sparse.pack(np.frombuffer(whole, np.uint8, offset=len(notes["model"])))
        if packed not in self._copies:
            self._keep(packed, self._data, parsed=False)
        return {"model": notes["compressed"], "data": packed}

    def _restore_own(self, own: tuple[Any, Any]) -> None:
        model, data = own  # Both are copied in place, because renderers and wrappers hold on to them.
        if model is not None:
            _copy_model(self._model, model)
        copy_data(self._data, self._model, data)

    def _keep(self, packed: sparse.Packed, data: Any, parsed: bool) -> None:
        copies, size = self._copies, 64 * len(packed[0])
        is_new = not copies or ((parsed or len(copies) > 1) and len(copies) * size < _MOST_BYTES)
        spare = mujoco.MjData(self._model) if is_new else copies.pop(next(iter(copies)))
        copy_data(spare, self._model, data)
        copies[packed] = spare


class PhysicsSaver(MujocoSaver):
    """The same for dm_control's `Physics`."""

    resources = ("model", "data", "_data", "_named", "_contexts", "_contexts_lock", "_warnings")
    ignores = (*MujocoSaver.ignores, "_warnings_before", "_new_warnings")  # Scratch space.


def copy_data(target: Any, model: Any, source: Any) -> None:
    """Call `mj_copyData`, which some releases of MuJoCo have in their C library alone."""
    if hasattr(mujoco, "mj_copyData"):
        mujoco.mj_copyData(target, model, source)
    else:
        _library().mj_copyData(*(ctypes.c_void_p(struct._address) for struct in (target, model, source)))


@cache
def _library() -> ctypes.CDLL:
    folder = Path(mujoco.__file__).parent
    for path in (*folder.glob("libmujoco*"), *folder.glob("mujoco.dll")):
        return ctypes.CDLL(str(path))
    raise SnapshotError(f"This install of MuJoCo {mujoco.__version__} has no mj_copyData. Upgrade it.")


def _binary(model: Any) -> Any:
    buffer = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    return buffer.data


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
