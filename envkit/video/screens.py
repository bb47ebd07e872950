"""What an env draws, and how fast it runs in real time."""

import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np

from envkit.introspection.layers import layers
from envkit.spaces import detached

_ATARI_FPS = 60  # ALE's metadata says 30, whatever the frame skip.
_DEFAULT_FPS = 30
# Without these, pygame looks for a display and speakers, and complains. With "dummy", highway-env draws nothing.
_SDL_DRIVERS = {"SDL_VIDEODRIVER": "offscreen", "SDL_AUDIODRIVER": "dummy"} if sys.platform == "linux" else {}
_NO_PICTURE = "The env draws no picture with render_mode='rgb_array'."


def screen(env: gymnasium.Env[Any, Any]) -> np.ndarray | str:
    """Render `env` as uint8 of shape (height, width, 3), or return one line that says why it cannot be."""
    unset = {name: driver for name, driver in _SDL_DRIVERS.items() if name not in os.environ}
    try:
        os.environ.update(unset)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about the frame's dtype and rate, which are settled here.
            return as_rgb(env.render() if env.render_mode == "rgb_array" else None)
    except NotImplementedError:
        return _NO_PICTURE
    except Exception as error:  # Renderers have error types of their own.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        hint = " Without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa." * hasattr(env.unwrapped, "mujoco_renderer")
        return f"The env cannot draw its screen: {type(error).__name__}: {cause}.{hint}"
    finally:
        for name in unset:
            os.environ.pop(name, None)


def as_rgb(rendered: Any) -> np.ndarray | str:
    """What `render` returned, as `screen` gives it. A batch of one frame counts as that frame."""
    frame = np.asarray(detached(rendered))
    if not frame.ndim or frame.dtype.kind not in "biuf":
        return _NO_PICTURE
    shape, frame = frame.shape, frame[0] if frame.ndim == 4 and len(frame) == 1 else frame
    frame = frame[..., None] if frame.ndim == 2 else frame
    if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or not frame.size:
        return f"The env's render() gives the shape {shape}, but a picture has the shape (height, width, 3)."
    if frame.dtype.kind in "fb" and frame.max() <= 1:
        frame = np.round(frame * 255.0)
    return np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)).clip(0, 255).astype(np.uint8)


def frames_per_step(env: gymnasium.Env[Any, Any]) -> float | None:
    """Emulator frames in one agent step (the mean, for a random skip), or None if this is no Atari game."""
    own = getattr(env.unwrapped, "_frameskip", None)
    if own is None:
        return None
    frames = (own[0] + own[1] - 1) / 2 if isinstance(own, tuple) else own
    return frames * (env.get_wrapper_attr("frame_skip") if env.has_wrapper_attr("frame_skip") else 1)


def frame_rate(env: gymnasium.Env[Any, Any]) -> float:
    """Agent steps in a second of the env's own time."""
    frames = frames_per_step(env)
    return fps_in(layer.metadata for layer in layers(env)) if frames is None else _ATARI_FPS / frames


def fps_in(metadata: Iterable[dict[str, Any] | None]) -> float:
    """The first frame rate that some layers' metadata give."""
    return float(next(filter(None, ((each or {}).get("render_fps") for each in metadata)), _DEFAULT_FPS))
