import warnings
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envkit.wrappers._leafwise import Conversion, Leafwise

_MOST_CHANNELS = 16


class ChannelsFirst(Leafwise):
    """Turns `(..., height, width, channels)` into `(..., channels, height, width)`, in a fresh contiguous array.

    An observation that is one `(height, width)` Box gains a channel axis. In a Dict or Tuple, only Boxes with
    three or more axes count as images. A shape that looks channels-first already gets a warning.
    """

    needs = "an image"

    def _conversion(self, leaf: Space[Any]) -> Conversion:
        fewest_axes = 2 if isinstance(self.env.observation_space, spaces.Box) else 3
        if not isinstance(leaf, spaces.Box) or len(leaf.shape) < fewest_axes:
            return None
        if len(leaf.shape) > 2 and leaf.shape[-3] <= _MOST_CHANNELS < leaf.shape[-1]:
            warnings.warn(
                f"An image of shape {leaf.shape} looks channels-first already, and ChannelsFirst will take its last "
                "axis for the channels. If it is, leave this wrapper out.",
                stacklevel=2,
            )
        return spaces.Box(_moved(leaf.low), _moved(leaf.high), dtype=leaf.low.dtype.type), _moved


def _moved(value: Any) -> np.ndarray:
    image = np.asarray(value)
    return (image[None] if image.ndim == 2 else np.moveaxis(image, -1, -3)).copy()
