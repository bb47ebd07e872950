"""Shortcuts to a game's start: not loading a cartridge twice, and restoring a start that is always the same."""

from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from envkit.errors import SnapshotError
from envkit.snapshots import ale_screens, ale_settings, ale_state, twister
from envkit.snapshots.ale_state import State
from envkit.snapshots.stella import Probe

# A reset keeps the console's RAM and draws a random timer. These cartridges start the same whatever both hold, in
# their default mode and difficulty. `python benchmarks/all_games.py` checks each of them.
SAME_START = {
    "air_raid", "amidar", "asterix", "atlantis", "atlantis2", "basic_math", "battle_zone", "blackjack", "bowling",
    "breakout", "carnival", "casino", "centipede", "defender", "donkey_kong", "double_dunk", "et", "flag_capture",
    "frogger", "gopher", "journey_escape", "keystone_kapers", "king_kong", "koolaid", "lost_luggage", "mr_do",
    "ms_pacman", "name_this_game", "othello", "pacman", "pong", "road_runner", "skiing", "space_invaders",
    "tic_tac_toe_3d", "trondead", "turmoil", "video_checkers", "video_chess", "video_pinball", "wizard_of_wor",
    "word_zapper",
}  # fmt: skip
REPAINT = 2  # A state holds no picture, so this many frames are always emulated: one for each frame buffer.
_MOST_STATES = 32
_RECORDING = ("display_screen", "sound", "sound_obs", "record_screen_dir", "record_sound_filename")


class _Load(NamedTuple):
    """The console just after its cartridge was loaded, which takes as long as some hundred steps."""

    choices: tuple[Any, ...]
    state: State
    draws: int  # How many numbers the load drew from the generator of sticky actions.


def remember_load(console: Any) -> None:
    """Keep the state of an `AtariEnv` that has just loaded its cartridge, if any other seed would give it too."""
    ale, choices, notes = console.ale, _choices(console), ale_settings.since_load(console)
    notes["in force"] = ale_settings.reported(ale)
    if choices is None or ale.game_over():
        return
    with suppress(SnapshotError):  # Such states cannot be edited.
        ale_state.layout(ale, notes["cartridge"])
        state = ale_state.clone(ale, sticky=True)
        draws = twister.draws_between(twister.seeded(ale.getInt("random_seed")), state.sticky)
        # The seed reaches a load only through sticky actions, and only in the few games that act while they load.
        if draws == 0 or (draws and not ale.getFloat(ale_settings.STICKY)):
            notes["load"] = _Load(choices, state, draws)


def seed_console(console: Any, seed: int) -> tuple[int, int]:
    """Do what `AtariEnv.reset` does with a seed, and return its `info["seeds"]`. A reset of the game must follow."""
    ale_screens.forget_screens(console)
    gymnasium.Env.reset(console, seed=seed)
    seeds, ale, load = console.seed_game(seed), console.ale, _last_load(console)
    if load is None or ale.getInt("random_seed") == -1:  # That means the clock.
        console.load_game()
        remember_load(console)
        return seeds
    generator = twister.seeded(ale.getInt("random_seed"))
    state = load.state._replace(sticky=twister.advanced(generator, load.draws) if load.draws else generator)
    probe = Probe.ready(ale, state)
    if Probe(ale, state).mid_frame:  # Of what a state leaves out, only this outlasts a reset.
        probe.hang_frame(np.empty(0))
    ale_state.restore(ale, state)
    return seeds


def _last_load(console: Any) -> _Load | None:
    """Return the load that the console runs on, if it is remembered and another would give the same."""
    load = ale_settings.since_load(console).get("load")
    return load if load is not None and load.choices == _choices(console) else None


def _choices(console: Any) -> tuple[Any, ...] | None:
    """Return what decides the next load, or None if the emulator records or has other settings than at the build."""
    settings = ale_settings.reported(console.ale)
    records = any(console.ale.getString(name) not in ("", "0", "false") for name in _RECORDING)
    if records or settings != ale_settings.as_built(console):
        return None
    return console._game, console._game_mode, console._game_difficulty, *settings.values()


class Starts:
    """The states of one game after a reset and each no-op, shared by a process's envs.

    Nothing is restored until a real reset has given the recorded state again, and never once one has given another.
    A reset after real play vouches for all resets, and one after a load for those that follow a load.
    """

    def __init__(self) -> None:
        self._states: list[tuple[State, float]] = []  # With the score so far, by the number of no-ops.
        self._confirmed: set[str] = set()
        self._refuted = False

    def begin(self, ale: Any, noops: int, after: str) -> tuple[int, float]:
        """Reset the game `after` a "load" or "play". Return how many of the `noops` are behind it, and their score."""
        now, done = ale_state.clone(ale), min(noops - REPAINT, len(self._states) - 1)
        # A reset draws one number. These games ignore it, but a mode that is chosen later may not ignore the next.
        generator = twister.advanced(now.console)
        if self._confirmed & {after, "play"} and not self._refuted and done >= 0:
            state, score = self._states[done]
            frames = (now.frame_number + state.episode_frame_number) % 2**32
            ale_state.restore(ale, state._replace(frame_number=frames, console=generator))
            return done, score
        ale.reset_game()
        real = ale_state.clone(ale)
        if not self._states:
            self.record(ale, 0, 0.0)
        elif real.comparable() != self._states[0][0]:
            self._refuted = True
        elif generator.startswith(real.console):
            self._confirmed.add(after)
        return 0, 0.0

    def record(self, ale: Any, noops: int, score: float) -> None:
        """Keep the state after `noops` no-ops, if it is the next one missing."""
        if noops == len(self._states) < _MOST_STATES and not self._refuted:
            self._states.append((ale_state.clone(ale).comparable(), score))


def starts_for(console: Any) -> Starts | None:
    """Return the shared starts that suit this `AtariEnv`, or None if its resets must be real."""
    if console._game not in SAME_START or console._game_mode is not None or console._game_difficulty is not None:
        return None
    load = _last_load(console)
    if load is None or console.ale.getFloat(ale_settings.STICKY):  # Sticky actions draw numbers during the no-ops.
        return None
    now = ale_state.clone(console.ale)  # Someone may have called setMode or setDifficulty.
    return _shared(load.choices) if (now.mode, now.difficulty) == (load.state.mode, load.state.difficulty) else None


@lru_cache(maxsize=16)
def _shared(choices: tuple[Any, ...]) -> Starts:
    return Starts()
