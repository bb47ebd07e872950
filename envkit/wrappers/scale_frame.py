from functools import partial
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envkit.wrappers._leafwise import Conversion, Leafwise


class ScaleFrame(Leafwise):
    """Turns uint8 Boxes into float32 by dividing by 255, and bool Boxes into 0.0 and 1.0.

    Other parts of a Dict or Tuple pass unchanged. Frames become four times as large, so with a replay
    buffer or worker processes it is cheaper to divide inside the network.
    """

    needs = "a uint8 or bool Box"

    def _conversion(self, leaf: Space[Any]) -> Conversion:
        if isinstance(leaf, spaces.Box) and leaf.dtype in (np.uint8, np.bool_):
            convert = _scaled if leaf.dtype == np.uint8 else partial(np.array, dtype=np.float32)
            return spaces.Box(0, 1, leaf.shape, np.float32), convert
        return None


def _scaled(value: Any) -> np.ndarray:
    frame = np.array(value, np.float32)
    frame /= 255
    return frame
