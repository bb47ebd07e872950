"""Compare two scripted drivers on the same 50 episodes of highway-env's parking task, and film the failures.

Run: pip install highway-env ".[logs,video]" && python examples/parking.py [EPISODES]
"""

import sys

import numpy as np

import envkit

METRES, SPEED = 100, 5  # The units of the env's observations.


def drive_towards(targets, observations):
    """Hold 4 m/s, and steer by the angle between the car's heading and its target."""
    car = observations["observation"]
    heading, wanted = car[:, 4] + 1j * car[:, 5], targets - METRES * (car[:, 0] + 1j * car[:, 1])
    speed = SPEED * np.hypot(car[:, 2], car[:, 3])
    return np.stack([4 - speed, 3 * np.angle(wanted / heading)], axis=1).clip(-1, 1).astype(np.float32)


def straight_in(observations):
    """Aim at the bay."""
    bay = observations["desired_goal"]
    return drive_towards(METRES * (bay[:, 0] + 1j * bay[:, 1]), observations)


def line_up_first(observations):
    """Aim at a point on the bay's axis, which moves into the bay as the car nears that axis."""
    car, bay = observations["observation"], observations["desired_goal"]
    place, axis = METRES * (bay[:, 0] + 1j * bay[:, 1]), bay[:, 4] + 1j * bay[:, 5]
    offset = (METRES * (car[:, 0] + 1j * car[:, 1]) - place) / axis  # Along the axis, and across it.
    ahead = np.maximum(offset.real + 4 - 0.7 * abs(offset.imag), -11)
    return drive_towards(place + axis * ahead, observations)


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 50)
    screen = {"config": {"screen_width": 480, "screen_height": 320}}
    with envkit.make_vec(
        "highway_env:parking-v0", 4, max_episode_steps=75, env_kwargs=screen, render_mode="rgb_array"
    ) as envs:
        simple = envkit.evaluate(straight_in, envs, seeds=seeds)
        careful = envkit.evaluate(line_up_first, envs, seeds=seeds, video="failures", record="failures")
    print(f"Straight in:   {simple}\nLine up first: {careful}")
    for name, (value, low, high) in envkit.compare(careful, simple).items():
        print(f"Difference in {name}: {value:+.2f} (95% interval {low:+.2f} to {high:+.2f})")
    for seed, path in zip(careful.seeds, careful.videos, strict=True):
        if path:
            print(f"Seed {seed} failed: {path}")
