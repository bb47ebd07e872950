"""The emulator's settings, which ALE leaves out of its states.

A setting takes effect when the cartridge is next loaded, as in a seeded reset. Until then ALE reports the new value
and plays by the old one.
"""

import math
import os
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from envkit.snapshots.ale_state import EPISODE_FRAME_NUMBER, deserialized, serialized, with_frame_number
from envkit.snapshots.notes import notes_on
from envkit.snapshots.stella import Probe

STICKY, FRAME_LIMIT = "repeat_action_probability", "max_num_frames_per_episode"
_NAMES = (
    *(STICKY, FRAME_LIMIT, "frame_skip", "truncate_on_loss_of_life", "color_averaging", "palette", "cpu"),
    *("system_random_seed", "reward_min", "reward_max", "paddle_min", "paddle_max"),
)
_SET_BY_GAME = {"backgammon": {"paddle_max": "1000000"}, "blackjack": {"paddle_max": "795000"}}

Settings = dict[str, str]


def reported(ale: Any) -> Settings:
    """Return the settings that bear on results."""
    return {name: ale.getString(name) for name in _NAMES}


def as_built(env: Any) -> Settings:
    """Return what `reported` gave when this `AtariEnv` was new."""
    arguments = env._ezpickle_kwargs
    settings = _as_built(arguments.get(STICKY, 0.25), arguments.get(FRAME_LIMIT))
    return settings | _SET_BY_GAME.get(env._game, {})


@lru_cache(maxsize=16)
def _as_built(sticky: float, limit: int | None) -> Settings:
    ale = sys.modules["ale_py"].ALEInterface()
    ale.setFloat(STICKY, sticky)
    if limit is not None:
        ale.setInt(FRAME_LIMIT, limit)
    return reported(ale)


def since_load(env: Any) -> dict[str, Any]:
    """Return a dict for notes on an `AtariEnv`, which is emptied whenever anyone loads a cartridge."""
    # Each load writes the cartridge's path into this setting, and so wipes out another spelling of the same path.
    notes, (folder, name) = notes_on(env), os.path.split(env.ale.getString("rom_file"))
    if os.path.basename(folder) != "." or "since load" not in notes:
        notes["since load"] = {}
        env.ale.setString("rom_file", name and os.path.join(folder, ".", name))
    return notes["since load"]


def apply(ale: Any, settings: Settings) -> None:
    """Make the emulator report the sticky-action probability and the frame limit in `settings`."""
    ale.setFloat(STICKY, float(settings[STICKY]))
    ale.setInt(FRAME_LIMIT, int(settings[FRAME_LIMIT]))


def in_force(ale: Any, settings: Settings) -> bool:
    """Whether the emulator plays by the sticky-action probability and the frame limit in `settings`.

    This spoils the game in progress: a reset or a full restore must follow.
    """
    if ale.game_over():
        ale.reset_game()
    state, probe = ale.cloneState(), Probe(ale)
    least = math.ceil(float(np.float32(settings[STICKY])) * 2**32)  # The least draw that lets a new action through.
    sticky = all(probe.obeys(draw) == (draw == least) for draw in (least - 1, least) if 0 <= draw < 2**32)

    def truncates(frames: int) -> bool:
        ale.restoreState(deserialized(with_frame_number(serialized(state), frames, EPISODE_FRAME_NUMBER)))
        return ale.game_truncated()

    limit = int(settings[FRAME_LIMIT])
    limited = truncates(limit) and not truncates(limit - 1) if limit > 0 else not truncates(2**31 - 1)
    ale.restoreState(state)
    return sticky and limited
