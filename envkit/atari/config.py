"""The settings of an Atari protocol, and the named protocols."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any

from envkit.checks import one_of, real_number, switch, whole_number
from envkit.wrappers.noop_reset import MOST_NOOPS
from envkit.wrappers.time_limit import limit
from envkit.wrappers.warp_frame import LARGEST_SIDE

LARGEST_INT = 2**31 - 1  # The emulator counts in C ints.
MOST_FRAMES = 108_000  # In a step or a stack: a whole game.


@dataclass(frozen=True, kw_only=True)
class AtariConfig:
    """How an Atari game is played and observed. The defaults are the `deepmind` protocol.

    A config is frozen, and checked when it is made. `frame_skip`, `frame_stack` and `noop_max` may be at most 108,000,
    and a side at most 4,096.

    Attributes:
        observation: "grayscale" or "rgb" (pooled and resized), "ram", or "raw" (what the id observes, untouched).
        grayscale: "opencv" pools RGB and then takes OpenCV's grey; "ale" pools the emulator's own grey.
        width: Columns of a resized picture.
        height: Rows of a resized picture.
        frame_skip: Emulator frames in a step. None, with "raw" only, keeps the id's own.
        frame_stack: Frames in an observation, along a new first axis. None adds no axis.
        padding: What fills a new episode's stack: "zero", or "reset" for its first frame.
        noop_max: A game starts after 1 to this many idle frames. 0 for none.
        episodic_life: A lost life terminates the episode.
        fire_reset: Each episode starts with FIRE, in games that have that action.
        fire_on_life_loss: FIRE follows a lost life, in games that have that action, and needs `episodic_life=False`.
        clip_reward: Pay the sign of the score.
        repeat_action_probability: The chance, each frame, that the last action sticks. None keeps the id's.
        full_action_space: All 18 actions, or only the game's own. None keeps the id's.
        max_frames: Emulator frames after which a game is truncated. None keeps the id's 108,000; -1 removes the cut.
    """

    observation: str = "grayscale"
    grayscale: str = "opencv"
    width: int = 84
    height: int = 84
    frame_skip: int | None = 4
    frame_stack: int | None = 4
    padding: str = "zero"
    noop_max: int = 30
    episodic_life: bool = True
    fire_reset: bool = True
    fire_on_life_loss: bool = False
    clip_reward: bool = True
    repeat_action_probability: float | None = None
    full_action_space: bool | None = None
    max_frames: int | None = None

    def __post_init__(self) -> None:
        def check(name: str, checker: Any, *limits: Any, optional: bool = False) -> None:
            value = getattr(self, name)
            if value is not None or not optional:  # Stored as checked, so that NumPy numbers become plain ones.
                object.__setattr__(self, name, checker(name, value, *limits))

        check("observation", one_of, ("grayscale", "rgb", "ram", "raw"))
        check("grayscale", one_of, ("opencv", "ale"))
        check("padding", one_of, ("zero", "reset"))
        check("width", whole_number, 1, LARGEST_SIDE)
        check("height", whole_number, 1, LARGEST_SIDE)
        check("frame_skip", whole_number, 1, MOST_FRAMES, optional=self.observation == "raw")
        check("frame_stack", whole_number, 1, MOST_FRAMES, optional=True)
        check("noop_max", whole_number, 0, MOST_NOOPS)
        for flag in ("episodic_life", "fire_reset", "fire_on_life_loss", "clip_reward"):
            check(flag, switch)
        check("repeat_action_probability", real_number, 0, 1, optional=True)
        check("full_action_space", switch, optional=True)
        check("max_frames", limit, LARGEST_INT, optional=True)
        if self.episodic_life and self.fire_on_life_loss:
            raise ValueError(
                "fire_on_life_loss is for whole games. Set episodic_life=False, or use fire_reset, which presses FIRE "
                "at the start of every life when lives are episodes."
            )

    @classmethod
    def preset(cls, name: str, **changes: Any) -> AtariConfig:
        """Return the protocol called `name`, with the settings in `changes` replaced."""
        known = [field.name for field in fields(cls)]
        for key in changes:
            if key not in known:
                hints = get_close_matches(key, known) or known
                raise TypeError(f"AtariConfig has no setting {key!r}. Did you mean one of: {', '.join(hints)}?")
        return replace(_PRESETS[one_of("The Atari protocol", name, PROTOCOLS)], **changes)

    def __str__(self) -> str:
        """The nearest protocol's name and the settings that differ, such as `gymnasium with frame_stack=2`."""

        def changes(name: str) -> list[str]:
            theirs = vars(_PRESETS[name])
            return [f"{key}={value!r}" for key, value in vars(self).items() if value != theirs[key]]

        name = min(PROTOCOLS, key=lambda name: len(changes(name)))
        return f"{name} with {', '.join(changes(name))}" if changes(name) else name


def as_config(atari: str | AtariConfig) -> AtariConfig:
    """Return the config that the `atari=` argument stands for."""
    if isinstance(atari, AtariConfig):
        return atari
    if not isinstance(atari, str):
        raise TypeError(f"atari must be an AtariConfig or one of {', '.join(map(repr, PROTOCOLS))}, not {atari!r}.")
    return _PRESETS[one_of("atari", atari, PROTOCOLS)]


_GYMNASIUM = AtariConfig(grayscale="ale", padding="reset", episodic_life=False, fire_reset=False, clip_reward=False)
_PRESETS = {
    "deepmind": AtariConfig(),
    "gymnasium": _GYMNASIUM,
    "machado": replace(_GYMNASIUM, noop_max=0, repeat_action_probability=0.25, full_action_space=True),
    "ram": replace(_GYMNASIUM, observation="ram", frame_stack=None),
    "raw": replace(_GYMNASIUM, observation="raw", frame_skip=None, frame_stack=None, noop_max=0),
    "dopamine": replace(
        _GYMNASIUM, padding="zero", noop_max=0, repeat_action_probability=0.25, full_action_space=False
    ),
}
PROTOCOLS = tuple(_PRESETS)
"""The names that `atari=` and `AtariConfig.preset` take."""
