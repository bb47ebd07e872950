"""Saving and restoring the emulator inside an `ale_py.AtariEnv`, with the parts that ALE's own states leave out."""

from __future__ import annotations

import sys
import zlib
from typing import Any

import numpy as np

from envkit.errors import SnapshotError
from envkit.snapshots import ale_settings, ale_state
from envkit.snapshots.ale_settings import FRAME_LIMIT, STICKY, Settings
from envkit.snapshots.ale_state import serialized
from envkit.snapshots.stella import Probe

_UNRECORDED_VERSION = "0.12.1"  # The one ale-py that envkit ran on before it stored the version.


def save(env: Any) -> dict[str, Any]:
    """Return the emulator's whole state as plain data, and leave the emulator exactly as it was."""
    ale = _emulator(env)
    state = ale.cloneState(include_rng=True)
    shown = earlier = ale.getScreen()
    controls, mid_frame = None, False
    if not ale.game_over():  # Otherwise only a reset can follow, and it clears all that is hidden.
        probe = Probe(ale)
        mid_frame = probe.mid_frame
        try:
            if mid_frame:
                probe.finish_frame()
            controls = probe.held_controls()
            earlier = ale.getScreen()
            probe.hang_frame(shown) if mid_frame else probe.finish_frame()
        finally:
            ale.restoreState(state)
    saved = {
        "ale-py": _version(),
        "state": serialized(state),
        "screens": zlib.compress(earlier.tobytes() + shown.tobytes(), 1),
        "controls": controls,
        "mid_frame": mid_frame,
        "settings": ale_settings.reported(ale),
    }
    return {**saved, "settings_in_force": _settings_in_force(env, saved)}


def check(env: Any, saved: dict[str, Any]) -> None:
    """Raise `SnapshotError` unless `load` would be exact. ALE sees nothing of `saved` here."""
    ale = _emulator(env)
    version = saved.get("ale-py", _UNRECORDED_VERSION)
    if version != _version():
        raise SnapshotError(
            f"The snapshot was taken with ale-py {version}, and this is ale-py {_version()}, which may play or store "
            f"the game differently. To restore it: pip install ale-py=={version}"
        )
    local = serialized(ale.cloneState())
    if ale_state.cartridge(saved["state"]) != ale_state.cartridge(local):
        raise SnapshotError("The snapshot is of another Atari game.")
    if ale_state.outline(saved["state"]) != ale_state.outline(local):
        raise SnapshotError("The snapshot's emulator state is damaged, or comes from another build of ale-py.")
    settings = ale_settings.reported(ale)
    for name, value in saved.get("settings", {}).items():
        if name not in (STICKY, FRAME_LIMIT) and value != settings[name]:
            raise SnapshotError(
                f"The emulator's {name} is {value} in the snapshot, but {settings[name]} in this env. "
                "Set it as it was, call reset(seed=0) so that it takes effect, and restore again."
            )


def load(env: Any, saved: dict[str, Any]) -> None:
    """Put the emulator into a state from `save`, which may have been taken on another operating system."""
    check(env, saved)
    if "settings" in saved:
        if not ale_settings.in_force(env.ale, saved["settings_in_force"]):
            ale_settings.apply(env.ale, saved["settings_in_force"])
            env.load_game()
        ale_settings.apply(env.ale, saved["settings"])
    _load_console(env.ale, saved)


def _load_console(ale: Any, saved: dict[str, Any]) -> None:
    before = ale.cloneState()
    state = type(before)(ale_state.for_this_system(saved["state"], serialized(before)))
    earlier, shown = np.frombuffer(zlib.decompress(saved["screens"]), np.uint8).reshape(2, *ale.getScreenDims())
    ale.restoreState(state)
    if ale.game_over():
        ale.reset_game()  # The probe needs a game that runs.
    probe = Probe(ale)
    probe.finish_frame()
    probe.paint(earlier, shown)
    if saved["controls"] is not None:
        # Every probe swaps the buffers, so an even number of them must follow the painting.
        frames = probe.hold(tuple(saved["controls"])) + 1
        probe.set_masks()
        if frames % 2 == 0:
            probe.finish_frame()
        probe.hang_frame(shown) if saved["mid_frame"] else probe.finish_frame()
    ale.restoreState(state)
    if not np.array_equal(ale.getScreen(), shown):
        raise SnapshotError("This version of ale-py did not redraw the snapshot's screen, so it cannot be exact.")


def _settings_in_force(env: Any, saved: dict[str, Any]) -> Settings:
    """Find out whether settings that were changed after the build have taken effect yet."""
    built, now = ale_settings.as_built(env), saved["settings"]
    if now == built:
        return now
    try:
        for sticky in (now[STICKY], built[STICKY]):
            for limit in (now[FRAME_LIMIT], built[FRAME_LIMIT]):
                if ale_settings.in_force(env.ale, settings := {**now, STICKY: sticky, FRAME_LIMIT: limit}):
                    return settings
    finally:
        _load_console(env.ale, saved)
    raise SnapshotError(
        f"The emulator's {STICKY} or {FRAME_LIMIT} was changed, and has not taken effect. Call reset(seed=...) first."
    )


def _version() -> str:
    return sys.modules["ale_py"].__version__


def _emulator(env: Any) -> Any:
    ale = env.ale
    if env._game == "miniature_golf":
        raise SnapshotError("MiniatureGolf cannot be saved: ALE stores its counts of strokes and holes as booleans.")
    for setting, cause in (
        ("display_screen", "render_mode='human'"),
        ("sound_obs", "sound_obs=True"),
        ("color_averaging", "the emulator's color_averaging"),
    ):
        if ale.getString(setting) and ale.getBool(setting):  # An older ale-py may not know the setting.
            raise SnapshotError(f"An Atari env with {cause} cannot be saved or restored exactly. Make it without.")
    if ale.getInt("frame_skip") != 1:
        raise SnapshotError("The emulator's own frame_skip must be 1 for a snapshot. Use the env's frameskip instead.")
    ale_state.check_layout(serialized(ale.cloneState()))
    return ale
