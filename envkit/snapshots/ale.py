"""Saving and restoring the emulator inside an `ale_py.AtariEnv`, with the parts that ALE's own states leave out."""

import sys
import zlib
from functools import partial
from typing import Any

import numpy as np

from envkit.errors import SnapshotError
from envkit.snapshots import ale_screens, ale_settings, ale_state, sparse, twister
from envkit.snapshots.ale_screens import Screens, Unpainted
from envkit.snapshots.ale_settings import RESTORED, STICKY
from envkit.snapshots.savers import Saver
from envkit.snapshots.stella import Probe

_UNRECORDED_VERSION = "0.12.1"  # The one ale-py that envkit ran on before it stored the version.
_UNSAVABLE = {
    "display_screen": "render_mode='human'",
    "sound_obs": "sound_obs=True",
    "color_averaging": "the emulator's color_averaging",
}


class AtariSaver(Saver):
    """Saves the emulator as plain data, which any operating system reads, and leaves it exactly as it was."""

    resources = ("ale", "_action_set")

    def anchors(self) -> dict[str, Any]:
        return super().anchors() | {"ale": ale_screens.emulator(self.layer)}

    def _save_own(self) -> dict[str, Any]:
        env, ale = self.layer, _emulator(self.layer)
        if (in_force := ale_settings.in_force(env)) is None:
            raise SnapshotError(
                f"The emulator's {' or '.join(RESTORED)} was changed, and ALE does not say whether that has taken "
                "effect. Give it as an argument when the env is made."
            )
        can_stick = float(in_force[STICKY]) > 0 or "in force" not in ale_settings.since_load(env)
        state = ale_state.clone(ale, sticky=True)
        probe = Probe(ale, state, can_stick)
        shown = earlier = ale.getScreen()
        controls, mid_frame = None, False
        if not ale.game_over():  # Otherwise only a reset can follow, and it clears all that is hidden.
            mid_frame = probe.mid_frame
            try:
                if mid_frame:
                    probe.finish_frame()
                controls = probe.held_controls()
                earlier = ale.getScreen()
                probe.hang_frame(shown) if mid_frame else probe.finish_frame()
            finally:
                ale_state.restore(ale, state)
        if isinstance(env.ale, Unpainted):
            earlier, shown = env.ale.screens
        return {
            "ale-py": sys.modules["ale_py"].__version__,
            "state": bytes(state),
            "screens": _packed(earlier, shown),
            "controls": controls,
            "mid_frame": mid_frame,
            "settings": ale_settings.reported(ale),
            "settings_in_force": in_force,
        }

    def check(self, saved: dict[str, Any]) -> None:
        ale, own = _emulator(self.layer), saved["own"]
        version, installed = own.get("ale-py", _UNRECORDED_VERSION), sys.modules["ale_py"].__version__
        if version != installed:
            raise SnapshotError(
                f"The snapshot was taken with ale-py {version}, and this is ale-py {installed}, which may play or "
                f"store the game differently. To restore it: pip install ale-py=={version}"
            )
        state = ale_state.parse(own["state"])
        if state.cartridge != ale_settings.since_load(self.layer)["cartridge"]:
            raise SnapshotError("The snapshot is of another Atari game.")
        outline, is_gnu = ale_state.layout(ale, state.cartridge)
        if state.outline() != outline or bytes(state) != own["state"]:
            raise SnapshotError("The snapshot's emulator state is damaged, or comes from another build of ale-py.")
        for name, value in own.get("settings", {}).items():
            if name not in RESTORED and value != ale.getString(name):
                raise SnapshotError(
                    f"The emulator's {name} is {value} in the snapshot, but {ale.getString(name)} in this env. "
                    "Set it as it was, call reset(seed=0) so that it takes effect, and restore again."
                )
        if twister.has_position(state.console) != is_gnu:
            state = state._replace(console=twister.portable(state.console), sticky=twister.portable(state.sticky))
        saved["own"] = own | {"state": state}

    def _restore_own(self, own: dict[str, Any]) -> None:
        env = self.layer
        ale_screens.forget_screens(env)
        if "settings" in own:
            ale_settings.restore(env, own["settings_in_force"], own["settings"])
        screens = _unpacked(own["screens"], env.ale.getScreenDims())
        if own["mid_frame"] or not ale_screens.can_wait(env):
            _load(own, screens, env.ale)
        else:
            _load(own, None, env.ale)
            env.ale = Unpainted(env, screens, partial(_load, own, screens))


def _load(saved: dict[str, Any], screens: Screens | None, ale: Any) -> None:
    probe = Probe.ready(ale, saved["state"])
    if screens:
        probe.paint(*screens)
    if saved["controls"] is not None:
        swaps = 1 + (probe.hold(tuple(saved["controls"])) if saved["controls"] else 0)
        probe.set_masks()
        if screens:  # Every probe swaps the buffers, so an even number of them must follow the painting.
            if swaps % 2 == 0:
                probe.finish_frame()
            probe.hang_frame(screens[1]) if saved["mid_frame"] else probe.finish_frame()
    ale_state.restore(ale, saved["state"])
    if screens and not np.array_equal(ale.getScreen(), screens[1]):
        raise SnapshotError("This version of ale-py did not redraw the snapshot's screen, so it cannot be exact.")


def _packed(earlier: np.ndarray, shown: np.ndarray) -> sparse.Packed:
    """Store how each line differs from the one above, and how the second screen differs from the first."""
    changes = np.stack([earlier, shown])
    changes[0, 1:] ^= earlier[:-1]
    changes[1] ^= earlier
    return sparse.pack(changes.ravel())


def _unpacked(screens: sparse.Packed | bytes, shape: tuple[int, int]) -> Screens:
    if isinstance(screens, bytes):  # Formats 1 and 2.
        earlier, shown = np.frombuffer(zlib.decompress(screens), np.uint8).reshape(2, *shape)
        return earlier, shown
    lines, changes = sparse.unpack(screens).reshape(2, *shape)
    earlier = np.bitwise_xor.accumulate(lines.view(np.uint64)).view(np.uint8)
    changes ^= earlier
    return earlier, changes


def _emulator(env: Any) -> Any:
    ale = ale_screens.emulator(env)
    if env._game == "miniature_golf":
        raise SnapshotError("MiniatureGolf cannot be saved: ALE stores its counts of strokes and holes as booleans.")
    for setting, cause in _UNSAVABLE.items():
        if ale.getString(setting) and ale.getBool(setting):  # An older ale-py may not know the setting.
            raise SnapshotError(f"An Atari env with {cause} cannot be saved or restored exactly. Make it without.")
    if ale.getInt("frame_skip") != 1:
        raise SnapshotError("The emulator's own frame_skip must be 1 for a snapshot. Use the env's frameskip instead.")
    return ale
