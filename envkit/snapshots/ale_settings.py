"""The emulator's settings, which ALE leaves out of its states.

A setting takes effect when the cartridge is next loaded, as in a seeded reset. Until then ALE reports the new value
and plays by the old one.
"""

import os
import sys
from functools import lru_cache
from typing import Any

from envkit.snapshots import ale_state
from envkit.snapshots.notes import notes_on

RESTORED = STICKY, FRAME_LIMIT = "repeat_action_probability", "max_num_frames_per_episode"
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
    _set(ale, sticky, limit)
    return reported(ale)


def since_load(env: Any) -> dict[str, Any]:
    """Return a dict for notes on an `AtariEnv`, which is emptied whenever anyone loads a cartridge."""
    # Each load writes the cartridge's path into this setting, and so wipes out another spelling of the same path.
    notes, (folder, name) = notes_on(env), os.path.split(env.ale.getString("rom_file"))
    if os.path.basename(folder) != "." or "since load" not in notes:
        notes["since load"] = {"cartridge": ale_state.clone(env.ale).cartridge}
        env.ale.setString("rom_file", name and os.path.join(folder, ".", name))
    return notes["since load"]


def in_force(env: Any) -> Settings | None:
    """Return the settings that the emulator plays by, or None if they were changed and no load of ours has followed."""
    if known := since_load(env).get("in force"):
        return known
    built, now = as_built(env), reported(env.ale)
    return now if all(now[name] == built[name] for name in RESTORED) else None


def restore(env: Any, wanted: Settings, pending: Settings) -> None:
    """Make the emulator play by the `RESTORED` settings in `wanted`, and report those in `pending`."""
    present = in_force(env)
    if present is None or any(present[name] != wanted[name] for name in RESTORED):
        _set(env.ale, float(wanted[STICKY]), int(wanted[FRAME_LIMIT]))
        env.load_game()
    since_load(env)["in force"] = wanted
    _set(env.ale, float(pending[STICKY]), int(pending[FRAME_LIMIT]))


def _set(ale: Any, sticky: float, limit: int | None) -> None:
    ale.setFloat(STICKY, sticky)
    if limit is not None:
        ale.setInt(FRAME_LIMIT, limit)
