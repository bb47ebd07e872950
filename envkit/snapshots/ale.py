"""Saving and restoring the emulator inside an `ale_py.AtariEnv`, with the parts that ALE's own states leave out."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from envkit.errors import SnapshotError
from envkit.snapshots.stella import Probe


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
    return {
        "state": state.serialize(),
        "screens": zlib.compress(earlier.tobytes() + shown.tobytes(), 1),
        "controls": controls,
        "mid_frame": mid_frame,
    }


def load(env: Any, saved: dict[str, Any]) -> None:
    """Put the emulator into a state from `save`, which must be of the same game."""
    ale = _emulator(env)
    before = ale.cloneState()
    # The first string of a state is the cartridge's checksum. ALE reads on past a mismatch, into the wrong fields.
    if saved["state"][28:64] != before.serialize()[28:64]:
        raise SnapshotError("The snapshot is of another Atari game.")
    state = type(before)(saved["state"])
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


def _emulator(env: Any) -> Any:
    ale = env.ale
    if env._game == "miniature_golf":
        raise SnapshotError("MiniatureGolf cannot be saved: ALE stores its counts of strokes and holes as booleans.")
    for setting, cause in (
        ("display_screen", "render_mode='human'"),
        ("sound_obs", "sound_obs=True"),
        ("color_averaging", "the emulator's color_averaging"),
    ):
        if ale.getBool(setting):
            raise SnapshotError(f"An Atari env with {cause} cannot be saved or restored exactly. Make it without.")
    if ale.getInt("frame_skip") != 1:
        raise SnapshotError("The emulator's own frame_skip must be 1 for a snapshot. Use the env's frameskip instead.")
    return ale
