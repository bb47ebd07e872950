"""Shortcuts to a game's start: not loading a cartridge twice, and restoring a start that is always the same."""

from __future__ import annotations

import atexit
from functools import lru_cache
from typing import Any

from envkit.snapshots import ale_settings, twister
from envkit.snapshots.ale_state import (
    comparable,
    console_generator,
    serialized,
    with_console_generator,
    with_frame_number,
    with_generator,
)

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


class FirstLoad:
    """Stands in for the second load of a cartridge, which ALE's env makes at its first seeded reset.

    A load depends on the seed only through the sticky-action generator, so seeding that generator is enough, if
    nothing has happened to the emulator since.
    """

    def __init__(self, console: Any) -> None:
        self._console, self._seed = console, console.ale.getInt("random_seed")
        self._loaded = self._describe()

    def reseed(self) -> bool:
        """Take over the emulator's `random_seed` setting, or return False if only a real load will do."""
        ale, now = self._console.ale, self._describe()
        seed = ale.getInt("random_seed")  # -1 would mean the clock.
        # In a few games the load itself draws numbers. The generator is then no longer as it was seeded.
        state = ale.cloneState()
        words = twister.seeded(self._seed)
        unused = [with_generator(serialized(state), text) for text in (words, words.rpartition(b" ")[0])]
        if now != self._loaded or now[0] not in unused or seed == -1:
            return False
        ale.restoreState(type(state)(with_generator(serialized(state), twister.seeded(seed))))
        return True

    def _describe(self) -> tuple[Any, ...]:
        console, ale = self._console, self._console.ale
        settings = ale_settings.reported(ale), *map(ale.getString, _RECORDING)
        return serialized(ale.cloneState(include_rng=True)), settings, console._game_mode, console._game_difficulty


class Starts:
    """The states of one game after a reset and each no-op, shared by a process's envs.

    Nothing is restored until a real reset after real play has given the recorded state again, and never once one
    has given another.
    """

    def __init__(self, variant: tuple[int, int]) -> None:
        self._variant = variant
        self._states: list[tuple[Any, float]] = []  # With the score so far, by the number of no-ops.
        self._confirmed = self._refuted = False

    def begin(self, ale: Any, noops: int, played: bool) -> tuple[int, float]:
        """Reset the game, and return how many of the `noops` are already behind it, and their score."""
        now, done = ale.cloneState(), min(noops - REPAINT, len(self._states) - 1)
        self._refuted |= _variant(now) != self._variant  # Someone has called setMode or setDifficulty.
        # A reset draws one number. These games ignore it, but a mode that is chosen later may not ignore the next.
        generator = twister.advanced(console_generator(serialized(now)))
        if self._confirmed and not self._refuted and done >= 0:
            state, score = self._states[done]
            data = with_frame_number(serialized(state), now.getFrameNumber() + state.getEpisodeFrameNumber())
            ale.restoreState(type(state)(with_console_generator(data, generator)))
            return done, score
        ale.reset_game()
        real = serialized(ale.cloneState())
        if not self._states:
            self.record(ale, 0, 0.0)
        elif comparable(real) != comparable(serialized(self._states[0][0])):
            self._refuted = True
        elif played and generator.startswith(console_generator(real)):
            self._confirmed = True
        return 0, 0.0

    def record(self, ale: Any, noops: int, score: float) -> None:
        """Keep the state after `noops` no-ops, if it is the next one missing."""
        if noops == len(self._states) < _MOST_STATES and not self._refuted:
            self._states.append((ale.cloneState(), score))


def starts_for(console: Any) -> Starts | None:
    """Return the shared starts that suit this `AtariEnv`, or None if its resets must be real."""
    if not starts_the_same(console):
        return None
    return _shared(_variant(console.ale.cloneState()), console._game, *ale_settings.reported(console.ale).values())


def starts_the_same(console: Any) -> bool:
    """Whether this `AtariEnv` has a game, a mode and settings under which every start is the same."""
    if console._game not in SAME_START or console._game_mode is not None or console._game_difficulty is not None:
        return False
    settings = ale_settings.reported(console.ale)
    sticky = float(settings[ale_settings.STICKY])  # Sticky actions draw numbers during the no-ops.
    return not sticky and settings == ale_settings.as_built(console) and not console.ale.getString("record_screen_dir")


@lru_cache(maxsize=16)
def _shared(variant: tuple[int, int], *key: str) -> Starts:
    return Starts(variant)


atexit.register(_shared.cache_clear)  # ale-py reports states that outlive the interpreter as leaks.


def _variant(state: Any) -> tuple[int, int]:
    return state.getCurrentMode(), state.getDifficulty()
