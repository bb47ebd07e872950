"""Shortcuts to a game's start: not loading a cartridge twice, and restoring a start that is always the same."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from envkit.snapshots.stella import comparable, with_frame_number, with_generator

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
_LOAD_SETTINGS = (
    *("repeat_action_probability", "frame_skip", "max_num_frames_per_episode", "truncate_on_loss_of_life"),
    *("color_averaging", "system_random_seed", "reward_min", "reward_max", "paddle_min", "paddle_max", "cpu"),
    *("display_screen", "sound", "sound_obs", "record_screen_dir", "record_sound_filename"),
)


class FirstLoad:
    """Stands in for the second load of a cartridge, which ALE's env makes at its first seeded reset.

    A load depends on the seed only through the sticky-action generator, so seeding that generator is enough, if
    nothing has happened to the emulator since.
    """

    def __init__(self, ale: Any) -> None:
        self._ale, self._seed = ale, ale.getInt("random_seed")
        self._loaded = self._describe()

    def reseed(self) -> bool:
        """Take over the emulator's `random_seed` setting, or return False if only a real load will do."""
        ale, now = self._ale, self._describe()
        seed = ale.getInt("random_seed")  # -1 would mean the clock.
        # In a few games the load itself draws numbers. The generator is then no longer as it was seeded.
        if now != self._loaded or _seeded(self._seed) not in now[0] or seed == -1:
            return False
        state = ale.cloneState()
        ale.restoreState(type(state)(with_generator(state.serialize(), _seeded(seed) + b" 624")))
        return True

    def _describe(self) -> tuple[Any, ...]:
        return self._ale.cloneState(include_rng=True).serialize(), *map(self._ale.getString, _LOAD_SETTINGS)


def _seeded(seed: int) -> bytes:
    """Return the words of C++'s Mersenne Twister just after seeding. NumPy's old generator seeds the same way."""
    return " ".join(map(str, np.random.RandomState(seed % 2**32).get_state()[1].tolist())).encode()  # type: ignore[index]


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
        if self._confirmed and not self._refuted and done >= 0:
            state, score = self._states[done]
            frames = now.getFrameNumber() + state.getEpisodeFrameNumber()
            ale.restoreState(type(state)(with_frame_number(state.serialize(), frames)))
            return done, score
        ale.reset_game()
        if not self._states:
            self.record(ale, 0, 0.0)
        elif comparable(ale.cloneState().serialize()) != comparable(self._states[0][0].serialize()):
            self._refuted = True
        elif played:
            self._confirmed = True
        return 0, 0.0

    def record(self, ale: Any, noops: int, score: float) -> None:
        """Keep the state after `noops` no-ops, if it is the next one missing."""
        if noops == len(self._states) < _MOST_STATES and not self._refuted:
            self._states.append((ale.cloneState(), score))


def starts_for(console: Any) -> Starts | None:
    """Return the shared starts that suit this `AtariEnv`, or None if its resets must be real."""
    ale = console.ale
    usual = console._game in SAME_START and console._game_mode is None and console._game_difficulty is None
    if not usual or ale.getFloat("repeat_action_probability"):  # Sticky actions draw numbers during the no-ops.
        return None
    return _shared(_variant(ale.cloneState()), console._game, *map(ale.getString, _LOAD_SETTINGS))


@lru_cache(maxsize=16)
def _shared(variant: tuple[int, int], *key: str) -> Starts:
    return Starts(variant)


def _variant(state: Any) -> tuple[int, int]:
    return state.getCurrentMode(), state.getDifficulty()
