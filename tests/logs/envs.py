from gymnasium import spaces

from envkit.testing.envs import Count


def counts(*lengths, wrapper=lambda env: env):
    """Makers of Count envs that differ in length but share a space, so that they fit in one vector env."""

    def make(length):
        env = Count(length)
        env.observation_space = spaces.Box(0, max(lengths), (1,))
        return wrapper(env)

    return [lambda length=length: make(length) for length in lengths]
