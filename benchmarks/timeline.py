"""Where the time of a vector step goes, from a clock around every env's `step` and `reset`."""

import time
from typing import Any

import gymnasium
import numpy as np

import envkit
from envkit.vec.choice import divide

CASES = [("Pong", 8), ("BeamRider", 8), ("HalfCheetah-v5", 8), ("CartPole-v1", 64), ("CartPole-v1", 8)]
STEPS = 2000


class Clocked(gymnasium.Wrapper):
    """Keeps the seconds of each step, with those of the reset that follows it."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.seconds = [0.0]

    def step(self, action: Any) -> Any:
        start = time.perf_counter()
        result = self.env.step(action)
        self.seconds.append(time.perf_counter() - start)
        return result

    def reset(self, **options: Any) -> Any:
        start = time.perf_counter()
        result = self.env.reset(**options)
        self.seconds[-1] += time.perf_counter() - start
        return result


def shares(id: str, n: int) -> tuple[float, float, float]:
    with envkit.make_vec(id, n, seed=0, backend="mixed", atari="gymnasium", wrappers=[Clocked]) as envs:
        envs.reset()
        actions = [envs.action_space.sample() for _ in range(STEPS)]
        start = time.perf_counter()
        for batch in actions:
            envs.step(batch)
        total = time.perf_counter() - start
        seconds = np.array(envs.get_attr("seconds"))[:, 1:]
        busy = np.array([seconds[share].sum(axis=0) for share in divide(n, envs.workers)])
    mean, slowest = busy.mean(axis=0).sum() / total, busy.max(axis=0).sum() / total
    return mean, slowest - mean, 1 - slowest


if __name__ == "__main__":
    print("| Env | n | In the envs | Waiting for the slower process | The rest |\n|---|---|---|---|---|")
    for id, n in CASES:
        print(f"| {id} | {n} | " + " | ".join(f"{share:.0%}" for share in shares(id, n)) + " |")
