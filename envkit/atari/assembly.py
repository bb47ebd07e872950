"""Putting a game and a protocol together."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from envkit.atari.config import LARGEST_INT, MOST_FRAMES, AtariConfig, as_config
from envkit.atari.fused import FusedFrames
from envkit.atari.games import Scoreboard, WholeGames
from envkit.atari.names import Game, import_ale
from envkit.checks import one_of, switch, whole_number
from envkit.extras import opencv
from envkit.wrappers.clip_reward import ClipReward
from envkit.wrappers.episodic_life import EpisodicLife
from envkit.wrappers.fire_on_life_loss import FireOnLifeLoss
from envkit.wrappers.fire_reset import FireReset
from envkit.wrappers.frame_stack import FrameStack
from envkit.wrappers.max_and_skip import MaxAndSkip
from envkit.wrappers.noop_reset import NoopReset
from envkit.wrappers.time_limit import limit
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
# The releases of ale-py on which the fused path is known to equal the chain. Another is tried once in each process.
_exact_on = dict.fromkeys(("0.10.0", "0.10.1", "0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0", "0.12.1"), True)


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
        env_kwargs: ALE's `mode`, `difficulty`, `full_action_space`, `repeat_action_probability` and
            `max_num_frames_per_episode`, which win over the protocol. "raw" also takes `frameskip`, `obs_type`,
            `continuous`, `continuous_action_threshold` and `sound_obs`.
        render_mode: "rgb_array", "rgb_array_list" (one picture a step), "human" or None. Pictures are the whole
            screen, in colour.
        max_episode_steps: Agent steps in a game, across lives, in place of the id's limit on frames. -1 removes that
            limit. A `max_frames` in the config stays.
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
        steps = limit("max_episode_steps", max_episode_steps, LARGEST_INT)
        config = replace(config, max_frames=config.max_frames or -1)

    console = partial(_console, game, config, kwargs, render_mode and render_mode.removesuffix("_list"))
    env = _fused_frames(console, config) if switch("fused", fused) else _frames(console(), config)
    actions = env.unwrapped.get_action_meanings()  # type: ignore[attr-defined]
    if config.episodic_life:
        env = EpisodicLife(env)
    if config.fire_on_life_loss and "FIRE" in actions:
        env = FireOnLifeLoss(env)
    if config.fire_reset and "FIRE" in actions:
        env = FireReset(env)
    if config.clip_reward:
        env = ClipReward(env)
    if config.frame_stack is not None:
        env = FrameStack(env, config.frame_stack, padding=config.padding)
    env = WholeGames(env, asdict(config), None if steps == -1 else steps)
    if render_mode == "rgb_array_list":
        env = gymnasium.wrappers.RenderCollection(env)
    return env if monitor is None else monitor(env)


def _fused_frames(console: Callable[[], gymnasium.Env], config: AtariConfig) -> gymnasium.Env:
    """Make a console with the fused layer on it, or with the plain wrappers where that does not apply."""
    env: Any = console()
    version = import_ale().__version__
    patched = any(method.__globals__["__name__"] != "ale_py.env" for method in (env.step, env.reset, env._get_obs))
    # A limit of a few frames may have been spent on choosing the mode, and the console will then not run.
    if config.observation != "grayscale" or env.render_mode == "human" or env.ale.game_over():
        return _frames(env, config, new_console=_exact_on.get(version, False) and not patched)

    def fuse(env: gymnasium.Env) -> FusedFrames:
        skip = config.frame_skip or 1
        return FusedFrames(env, _noop_max(env, config), skip, config.width, config.height, config.grayscale)

    opencv()  # The plain wrappers need it too, so its absence is no reason to fall back.
    try:
        if patched:
            raise RuntimeError("AtariEnv has been patched.")
        if version not in _exact_on:
            _exact_on[version] = _rehearsal(fuse(console())) == _rehearsal(_frames(console(), config))
        if not _exact_on[version]:
            raise RuntimeError("Its results differ from those of envkit's fast path.")
        return fuse(env)
    except Exception as error:
        warnings.warn(f"Atari runs on the slower, plain wrappers with this ale-py: {error}", stacklevel=3)
        return _frames(console(), config)  # A probe that failed may have left the first console in any state.


def _rehearsal(env: gymnasium.Env) -> list[Any]:
    """Play the starts of three games, and return all that an agent would see."""
    seen = []
    for seed in (0, None, 1):
        results: list[Any] = [env.reset(seed=seed)]
        results[0][1].pop("seeds", None)
        results += [env.step(step % env.action_space.n) for step in range(20)]  # type: ignore[attr-defined]
        seen += [(np.asarray(frame).tobytes(), rest) for frame, *rest in results]
    return seen


def _noop_max(env: gymnasium.Env, config: AtariConfig) -> int:
    return config.noop_max if "NOOP" in env.unwrapped.get_action_meanings() else 0  # type: ignore[attr-defined]


def _frames(env: gymnasium.Env, config: AtariConfig, new_console: bool = False) -> gymnasium.Env:
    """Add the wrappers that work frame by frame. These are what the fused path replaces."""
    pictures = config.observation in ("grayscale", "rgb")
    env = Scoreboard(env, new_console)
    if noop_max := _noop_max(env, config):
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
    for key in kwargs.keys() & {"continuous", "sound_obs"}:
        kwargs[key] = switch(key, kwargs[key])
    skip = kwargs.get("frameskip", 1)
    for frames in skip if isinstance(skip, tuple) else [skip]:  # A tuple is a range to draw from.
        whole_number("frameskip", frames, 1, MOST_FRAMES)
    changes = {key: kwargs.pop(key) for key in _ALSO_SETTINGS if key in kwargs}
    if "max_num_frames_per_episode" in kwargs:
        changes["max_frames"] = kwargs.pop("max_num_frames_per_episode") or -1
    return replace(config, **changes)


def _console(game: Game, config: AtariConfig, kwargs: dict[str, Any], render_mode: str | None) -> gymnasium.Env:
    """Make ALE's own env with no wrapper on it."""
    ale_py = import_ale()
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
    given = [key for key in ("mode", "difficulty") if kwargs.get(key) is not None]
    chosen = {key: whole_number(key, kwargs[key], 0, LARGEST_INT) for key in given}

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
