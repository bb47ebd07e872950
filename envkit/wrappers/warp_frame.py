import gymnasium
import numpy as np
from gymnasium import spaces

from envkit.checks import switch, whole_number
from envkit.extras import opencv
from envkit.wrappers._base import Wrapper

LARGEST_SIDE = 4096


class WarpFrame(Wrapper, gymnasium.ObservationWrapper):
    """Turns RGB into OpenCV's grey, then resizes to `width` and `height` by area averaging.

    Grey frames have the shape (height, width), and colour frames (height, width, 3). The env must observe uint8
    pictures of shape (H, W, 3), (H, W, 1) or (H, W). `grayscale=False` keeps any colours.
    """

    def __init__(self, env: gymnasium.Env, width: int = 84, height: int = 84, grayscale: bool = True) -> None:
        self.width = whole_number("width", width, maximum=LARGEST_SIDE)
        self.height = whole_number("height", height, maximum=LARGEST_SIDE)
        grayscale = switch("grayscale", grayscale)
        super().__init__(env, width=self.width, height=self.height, grayscale=grayscale)
        space = env.observation_space
        is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
        if not (is_bytes and space.shape and len(space.shape) >= 2 and space.shape[2:] in ((), (1,), (3,))):
            raise TypeError(
                f"WarpFrame needs uint8 pictures of shape (H, W, 3), (H, W, 1) or (H, W), but the env observes {space}."
            )
        opencv()  # A broken install should fail here, not at the first reset.
        colour = space.shape[2:] == (3,)
        self._to_grey = colour and grayscale
        channels = (3,) if colour and not grayscale else ()
        self.observation_space = spaces.Box(0, 255, (self.height, self.width, *channels), np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        cv2 = opencv()
        if self._to_grey:
            observation = cv2.cvtColor(observation, cv2.COLOR_RGB2GRAY)
        return cv2.resize(observation, (self.width, self.height), interpolation=cv2.INTER_AREA)
