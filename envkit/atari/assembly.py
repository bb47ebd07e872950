"""Putting a game and a protocol together."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import gymnasium

from envkit.atari.config import AtariConfig, as_config, limit
from envkit.atari.fused import FusedFrames, FusedStack
from envkit.atari.games import Scoreboard, WholeGames
from envkit.atari.names import Game
from envkit.checks import one_of, whole_number
from envkit.errors import SnapshotError
from envkit.wrappers.clip_reward import ClipReward
from envkit.wrappers.episodic_life import EpisodicLife
from envkit.wrappers.fire_on_life_loss import FireOnLifeLoss
from envkit.wrappers.fire_reset import FireReset
from envkit.wrappers.frame_stack import FrameStack
from envkit.wrappers.max_and_skip import MaxAndSkip
from envkit.wrappers.noop_reset import NoopReset
from envkit.wrappers.warp_frame import WarpFrame

_RENDER_MODES = ("rgb_array", "rgb_array_list", "human")
_ALSO_SETTINGS: tuple[str, ...] = ("full_action_space", "repeat_action_probability")
_ALWAYS_ALLOWED = ("mode", "difficulty", *_ALSO_SETTINGS, "max_num_frames_per_episode")
# Arguments of ALE's env that only `raw` leaves open, with the value that does no harm and the way to get the rest.
_PROTOCOL_DECIDES = {
    "frameskip": (1, "set frame_skip in an AtariConfig"),
    "obs_type": (None, "set observation in an AtariConfig"),
    "continuous": (False, "use atari='raw'"),
    "continuous_action_threshold": (0.5, "use atari='raw'"),
    "sound_obs": (False, "use atari='raw'"),
}


def build(
    game: Game,
    atari: str | AtariConfig = "deepmind",
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    render_mode: str | None = None,
    max_episode_steps: int | None = None,
    monitor: Callable[[gymnasium.Env], gymnasium.Env] | None = None,
    fused: bool = True,
) -> gymnasium.Env:
    """Return `game` under a protocol.

    Args:
        game: From `find_game`.
        atari: A protocol's name, or a config.
        env_kwargs: Arguments of ALE's env, such as `mode` and `difficulty`. They win over the protocol's settings.
        render_mode: "rgb_array", "rgb_array_list", "human" or None.
        max_episode_steps: Agent steps in a game, in place of the limit on frames. -1 removes every limit.
        monitor: Wraps the finished env in a Monitor.
        fused: False builds the chain of readable wrappers, which gives the same results more slowly.
    """
    if not isinstance(game, Game):
        raise TypeError(f"game must be a Game from find_game(), which gives None for other envs, not {game!r}.")
    kwargs = dict(env_kwargs or {})
    in_kwargs = kwargs.pop("render_mode", None)
    render_mode = render_mode or in_kwargs or game.spec.kwargs.get("render_mode")
    if render_mode is not None:
        one_of("An Atari game's render_mode", render_mode, _RENDER_MODES)
    config = _with_kwargs(as_config(atari), kwargs)
    steps = game.spec.max_episode_steps
    if max_episode_steps is not None:
        steps = limit("max_episode_steps", max_episode_steps)
        config = replace(config, max_frames=config.max_frames or -1)

    env = _console(game, config, kwargs, render_mode and render_mode.removesuffix("_list"))
    actions = env.unwrapped.get_action_meanings()  # type: ignore[attr-defined]
    noop_max = config.noop_max if "NOOP" in actions else 0
    quick = _fused_frames(env, config, noop_max) if fused else None
    env = quick or _frames(env, config, noop_max)
    if config.episodic_life:
        env = EpisodicLife(env)
    if config.fire_on_life_loss and "FIRE" in actions:
        env = FireOnLifeLoss(env)
    if config.fire_reset and "FIRE" in actions:
        env = FireReset(env)
    if config.clip_reward:
        env = ClipReward(env)
    if config.frame_stack is not None:
        env = (FusedStack if quick else FrameStack)(env, config.frame_stack, padding=config.padding)
    env = WholeGames(env, asdict(config), None if steps == -1 else steps)
    if render_mode == "rgb_array_list":
        env = gymnasium.wrappers.RenderCollection(env)
    return env if monitor is None else monitor(env)


def _fused_frames(env: gymnasium.Env, config: AtariConfig, noop_max: int) -> gymnasium.Env | None:
    """Add the fused layer, or return None where it does not apply."""
    if config.observation != "grayscale" or config.frame_skip is None or env.render_mode == "human":
        return None
    if env.unwrapped.ale.game_over():  # type: ignore[attr-defined]
        return None  # A limit of a few frames was spent on choosing the mode, and the console will not run.
    try:
        return FusedFrames(env, noop_max, config.frame_skip, config.width, config.height, config.grayscale)
    except SnapshotError as error:
        warnings.warn(f"Atari runs on the slower, plain wrappers with this ale-py: {error}", stacklevel=3)
        return None


def _frames(env: gymnasium.Env, config: AtariConfig, noop_max: int) -> gymnasium.Env:
    """Add the wrappers that work frame by frame. These are what the fused path replaces."""
    pictures = config.observation in ("grayscale", "rgb")
    env = Scoreboard(env)
    if noop_max:
        env = NoopReset(env, noop_max)
    if config.frame_skip is not None:
        env = MaxAndSkip(env, config.frame_skip, pool=pictures)
    if pictures:
        env = WarpFrame(env, config.width, config.height, grayscale=config.observation == "grayscale")
    return env


def _with_kwargs(config: AtariConfig, kwargs: dict[str, Any]) -> AtariConfig:
    """Refuse the arguments that cannot work, and move those that are also settings from `kwargs` into the config."""
    for key, value in kwargs.items():
        if key in _PROTOCOL_DECIDES:
            harmless, cure = _PROTOCOL_DECIDES[key]
            decided = config.frame_skip is not None if key == "frameskip" else config.observation != "raw"
            if decided and value != harmless:
                raise ValueError(f"env_kwargs cannot set {key}={value!r} under the protocol {config}: {cure}.")
        elif key not in _ALWAYS_ALLOWED:
            raise TypeError(f"An Atari game takes no env_kwargs {key!r}. It takes {', '.join(_ALWAYS_ALLOWED)}.")
    changes = {key: kwargs.pop(key) for key in _ALSO_SETTINGS if key in kwargs}
    if "max_num_frames_per_episode" in kwargs:
        changes["max_frames"] = kwargs.pop("max_num_frames_per_episode") or -1
    return replace(config, **changes)


def _console(game: Game, config: AtariConfig, kwargs: dict[str, Any], render_mode: str | None) -> gymnasium.Env:
    """Make ALE's own env with no wrapper on it."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # The env does this too, but after the banner.
    kwargs = {**game.spec.kwargs, **kwargs, "render_mode": render_mode}
    if config.observation != "raw":
        ale_grey = config.observation == "grayscale" and config.grayscale == "ale"
        kwargs["obs_type"] = "grayscale" if ale_grey else "ram" if config.observation == "ram" else "rgb"
        if game.bare:
            kwargs["repeat_action_probability"] = 0.0
    if config.frame_skip is not None:
        kwargs["frameskip"] = 1
    for key in _ALSO_SETTINGS:
        if getattr(config, key) is not None:
            kwargs[key] = getattr(config, key)
    if config.max_frames is not None:
        kwargs["max_num_frames_per_episode"] = None if config.max_frames == -1 else config.max_frames
    chosen = {key: whole_number(key, kwargs[key], 0) for key in ("mode", "difficulty") if kwargs.get(key) is not None}

    spec = replace(game.spec, kwargs={}, max_episode_steps=None, order_enforce=False, disable_env_checker=True)
    try:
        return gymnasium.make(spec, **{**kwargs, **chosen})
    except RuntimeError as error:
        if not chosen:
            raise
        ale = ale_py.AtariEnv(kwargs["game"]).ale
        raise ValueError(
            f"{spec.id} cannot be played with {chosen}. Its modes are {ale.getAvailableModes()}, "
            f"and its difficulties are {ale.getAvailableDifficulties()}."
        ) from error
