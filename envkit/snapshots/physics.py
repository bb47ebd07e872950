"""The state of a MuJoCo simulation, inside Gymnasium's envs and dm_control's."""

import ctypes
import itertools
import pickle
import re
import sys
import zlib
from typing import Any

import mujoco
import numpy as np

from envkit.errors import SnapshotError
from envkit.snapshots import memory, sparse
from envkit.snapshots.notes import notes_on
from envkit.snapshots.savers import Saver

# Those that fix the layout of a model and its data. The count of compensated bodies follows from the model's values.
_SIZES = [name for name in vars(mujoco.MjModel) if re.fullmatch(r"n(?!ame|umeric|gravcomp)\w+", name)]
_MOST_BYTES = 2**25  # Of the serialised states that one env keeps live copies of.
# Windows finds a loaded library by its name. Other systems find its functions through a module that uses it.
_LIBRARY = ctypes.CDLL("mujoco.dll" if sys.platform == "win32" else mujoco._functions.__file__)
_SIGNED_AT: dict[type, int] = {}  # Where each struct has its `signature`, which the bindings cannot set.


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
        if other := [name for name in _SIZES if getattr(self._model, name) != getattr(data.model, name)]:
            raise SnapshotError(
                f"The snapshot's MuJoCo model has another {other[0]}, which cannot be set. Build the env as it was "
                "built when the snapshot was taken."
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
            overwrite(self._model, model)
        overwrite(self._data, self._model, data)

    def _keep(self, packed: sparse.Packed, data: Any, parsed: bool) -> None:
        copies, size = self._copies, 64 * len(packed[0])
        is_new = not copies or ((parsed or len(copies) > 1) and len(copies) * size < _MOST_BYTES)
        spare = mujoco.MjData(self._model) if is_new else copies.pop(next(iter(copies)))
        overwrite(spare, self._model, data)
        copies[packed] = spare


class PhysicsSaver(MujocoSaver):
    """The same for dm_control's `Physics`."""

    resources = ("model", "data", "_data", "_named", "_contexts", "_contexts_lock", "_warnings")
    ignores = (*MujocoSaver.ignores, "_warnings_before", "_new_warnings")  # Scratch space.


def overwrite(target: Any, *arguments: Any) -> None:
    """Call `mj_copyModel` or `mj_copyData`. The bindings lack the first, and in some releases the second."""
    name, signature = type(target).__name__.replace("Mj", "mj_copy"), getattr(target, "signature", 0)
    if signature and type(target) not in _SIGNED_AT:
        _SIGNED_AT[type(target)] = next(at for at in itertools.count(0, 8) if _word(target, at).value == signature)
    if hasattr(mujoco, name):
        getattr(mujoco, name)(target, *arguments)
    else:
        getattr(_LIBRARY, name)(*(ctypes.c_void_p(struct._address) for struct in (target, *arguments)))
    if signature:  # A stored struct has none, and `bind` would then refuse the env's MjSpec.
        _word(target, _SIGNED_AT[type(target)]).value = signature


def _word(struct: Any, offset: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(struct._address + offset)


def _binary(model: Any) -> Any:
    buffer = np.empty(mujoco.mj_sizeModel(model), np.uint8)
    mujoco.mj_saveModel(model, None, buffer)
    return buffer.data
