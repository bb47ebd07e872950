"""Drive MountainCar to its flag by breadth-first search over snapshots, where random play never gets there."""

from collections import deque

import numpy as np

import envkit

HOLD = 5  # Steps for which each action is held.
CELL = np.array([0.06, 0.005])  # Positions and speeds this close count as the same place.


def plan(env, observation):
    """Return the actions that reach the flag from where `env` stands, and leave it standing there."""
    root = envkit.snapshot(env)
    queue, visited = deque([(root, [])]), {tuple(observation // CELL)}
    while queue:
        state, actions = queue.popleft()
        for action in range(env.action_space.n):
            envkit.restore(env, state)
            for steps in range(1, HOLD + 1):
                observation, _, terminated, truncated, _ = env.step(action)
                if terminated:
                    envkit.restore(env, root)
                    return actions + [action] * steps
                if truncated:
                    break
            if not truncated and (cell := tuple(observation // CELL)) not in visited:
                visited.add(cell)
                queue.append((envkit.snapshot(env), actions + [action] * HOLD))
    raise RuntimeError("The flag is out of reach. Try smaller cells.")


def play(env, actions):
    """Return the score of an episode in which `actions` are played."""
    for action in actions:
        *_, info = env.step(action)
        if "episode" in info:
            return info["episode"]["r"]


def main(episodes=3):
    planned, random = [], []
    with envkit.make_env("MountainCar-v0", seed=0) as env:
        for _ in range(episodes):
            observation, _ = env.reset()
            planned.append(play(env, plan(env, observation)))
            env.reset()
            random.append(play(env, iter(env.action_space.sample, None)))
    print(f"Search scores {np.mean(planned):.0f}, and random play {np.mean(random):.0f}.")
    return planned, random


if __name__ == "__main__":
    main()
