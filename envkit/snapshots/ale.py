"""Saving and restoring the emulator inside an `ale_py.AtariEnv`, with the parts that ALE's own states leave out."""

import sys
import zlib
from functools import partial
from typing import Any

import numpy as np

from envkit.errors import SnapshotError
from envkit.snapshots import ale_screens, ale_settings, ale_state, sparse
from envkit.snapshots.ale_screens import Screens, Unpainted
from envkit.snapshots.ale_settings import RESTORED, STICKY
from envkit.snapshots.ale_state import serialized
from envkit.snapshots.stella import Probe

_UNRECORDED_VERSION = "0.12.1"  # The one ale-py that envkit ran on before it stored the version.
_UNSAVABLE = {
    "display_screen": "render_mode='human'",
    "sound_obs": "sound_obs=True",
    "color_averaging": "the emulator's color_averaging",
}


def save(env: Any) -> dict[str, Any]:
    """Return the emulator's whole state as plain data, and leave the emulator exactly as it was."""
    ale = _emulator(env)
    state = ale.cloneState(include_rng=True)
    data = serialized(state)
    if (in_force := ale_settings.in_force(env)) is None:
        raise SnapshotError(
            f"The emulator's {' or '.join(RESTORED)} was changed, and ALE does not say whether that has taken effect. "
            "Give it as an argument when the env is made."
        )
    sticky = float(in_force[STICKY]) > 0 or "in force" not in ale_settings.since_load(env)  # Else no action sticks.
    probe = Probe(ale, ale_state.without_generator(data)[0], sticky)
    shown = earlier = ale.getScreen()
    controls: tuple[int, ...] | None = None
    mid_frame = False
    if not ale.game_over():  # Otherwise only a reset can follow, and it clears all that is hidden.
        mid_frame = probe.mid_frame
        try:
            if mid_frame:
                probe.finish_frame()
            if sticky:
                controls = probe.held_controls()
            else:
                controls = ()
                probe.finish_frame()
            earlier = ale.getScreen()
            probe.hang_frame(shown) if mid_frame else probe.finish_frame()
        finally:
            ale.restoreState(state)
    if isinstance(env.ale, Unpainted):
        earlier, shown = env.ale.screens
    return {
        "ale-py": _version(),
        "state": data,
        "screens": _packed(earlier, shown),
        "controls": controls,
        "mid_frame": mid_frame,
        "settings": ale_settings.reported(ale),
        "settings_in_force": in_force,
    }


def check(env: Any, saved: dict[str, Any]) -> None:
    """Raise `SnapshotError` unless `load` would be exact. ALE sees nothing of `saved` here."""
    ale = _emulator(env)
    version = saved.get("ale-py", _UNRECORDED_VERSION)
    if version != _version():
        raise SnapshotError(
            f"The snapshot was taken with ale-py {version}, and this is ale-py {_version()}, which may play or store "
            f"the game differently. To restore it: pip install ale-py=={version}"
        )
    local = _sample(env)
    if ale_state.cartridge(saved["state"]) != ale_state.cartridge(local):
        raise SnapshotError("The snapshot is of another Atari game.")
    if ale_state.outline(saved["state"]) != ale_state.known_outline(local):
        raise SnapshotError("The snapshot's emulator state is damaged, or comes from another build of ale-py.")
    settings = ale_settings.reported(ale)
    for name, value in saved.get("settings", {}).items():
        if name not in RESTORED and value != settings[name]:
            raise SnapshotError(
                f"The emulator's {name} is {value} in the snapshot, but {settings[name]} in this env. "
                "Set it as it was, call reset(seed=0) so that it takes effect, and restore again."
            )


def load(env: Any, saved: dict[str, Any]) -> None:
    """Put the emulator into a state that has passed `check`. It may come from another operating system."""
    ale_screens.forget_screens(env)
    if "settings" in saved:
        wanted, present = saved["settings_in_force"], ale_settings.in_force(env)
        if present is None or any(present[name] != wanted[name] for name in RESTORED):
            ale_settings.apply(env.ale, wanted)
            env.load_game()
        ale_settings.since_load(env)["in force"] = wanted
        ale_settings.apply(env.ale, saved["settings"])
    screens = _unpacked(saved["screens"], env.ale.getScreenDims())
    saved = {**saved, "state": ale_state.for_this_system(saved["state"], _sample(env))}
    restore = partial(_load_console, saved=saved, screens=screens)
    if saved["mid_frame"] or not ale_screens.can_wait(env):
        restore(env.ale)
    else:
        _load_console(env.ale, saved, None)
        env.ale = Unpainted(env, screens, restore)


def _load_console(ale: Any, saved: dict[str, Any], screens: Screens | None) -> None:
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
    ale.restoreState(ale_state.deserialized(saved["state"]))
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


def _sample(env: Any) -> bytes:
    """Return any state of the game that is loaded."""
    known = ale_settings.since_load(env)
    if "sample" not in known:
        known["sample"] = serialized(env.ale.cloneState())
    return known["sample"]


def _version() -> str:
    return sys.modules["ale_py"].__version__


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
