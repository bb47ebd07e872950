"""Envs that misbehave on cue. Workers import this module, so it imports no test tools."""

import ctypes
import os
import signal
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from envkit.testing.envs import Count


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


class NeedsTwo(Exception):
    """Pickles, but cannot be loaded again."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def misbehave(how):
    if how == "raise":
        raise ZeroDivisionError("the cause")
    if how == "unpicklable":
        raise Unpicklable
    if how == "unloadable":
        raise NeedsTwo("one", "two")
    if how == "sys.exit":
        sys.exit(7)
    if how == "exit":
        os._exit(3)
    if how == "abort":
        os.abort()
    if how == "kill":
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    if how == "hang":
        time.sleep(600)
    if how == "hang with the GIL":
        ctypes.PyDLL(None).sleep(600) if os.name == "posix" else ctypes.PyDLL("kernel32").Sleep(600_000)
    if how == "orphan":  # Leaves a child that holds all of the worker's descriptors.
        if os.fork() == 0:
            time.sleep(600)
        os._exit(4)


class Faulty(Count):
    """A Count that misbehaves in `where`: "init", "reset", "autoreset", "close", or the number of a step.

    With `once`, the path of a file, it does so only until that file exists, which outlasts a restart.
    """

    def __init__(self, how=None, where=2, once=None, length=5):
        super().__init__(length)
        self.how, self.where, self.once = how, where, once
        self.gain = 1
        self.check("init")

    def check(self, where):
        if self.how and where == self.where and not (self.once and Path(self.once).exists()):
            if self.once:
                Path(self.once).touch()
            misbehave(self.how)

    def reset(self, *, seed=None, options=None):
        self.check("autoreset" if self.t else "reset")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.check(self.t + 1)
        return super().step(action)

    def close(self):
        self.check("close")

    def add(self, first, second=0):
        return self.gain + first + second

    def explode(self, how="raise"):
        misbehave(how)


class Walk(gymnasium.Env):
    """A random walk that depends on seed, options and actions, and ends both ways, with infos that vary."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)

    def __init__(self, pause=0.0):
        self.action_space = spaces.Discrete(3)
        self.gain, self.pause = 1.0, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.position = self.np_random.normal(size=2) + (options or {}).get("shift", 0)
        return self.position.astype(np.float32), {"start": float(self.position[0])}

    def step(self, action):
        time.sleep(self.pause)
        self.t += 1
        self.position += self.np_random.normal(size=2) + action - 1
        info = {"t": self.t, "x": self.position[0]}
        if self.t % 3 == 0:
            info["nested"] = {"array": self.position.copy(), "text": f"step {self.t}", "flag": np.bool_(True)}
        ended = bool(self.np_random.random() < 0.15)
        return self.position.astype(np.float32), self.gain * self.position[1], ended, self.t == 7, info

    def render(self):
        return np.full((2, 2, 3), self.t, np.uint8)


class Echo(gymnasium.Env):
    """Observes its last action, in any space."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return action, 0.0, self.t == 3, False, {}


class Keeps(Count):
    """Keeps its last action, in any space."""

    def __init__(self, space):
        super().__init__(99)
        self.action_space = space

    def step(self, action):
        self.action = action
        return super().step(0)


class Waits(Count):
    """Each step sleeps, or else computes, for `seconds`."""

    def __init__(self, seconds, computes=False):
        super().__init__(99)
        self.seconds, self.computes = seconds, computes

    def step(self, action):
        until = time.process_time() + self.seconds
        while self.computes and time.process_time() < until:
            pass
        time.sleep(0 if self.computes else self.seconds)
        return super().step(action)


class Gated(Count):
    """A step waits until the file `gate` exists."""

    def __init__(self, gate):
        super().__init__(99)
        self.gate = gate

    def step(self, action):
        while not self.gate.exists():
            time.sleep(0.01)
        return super().step(action)


class Says(gymnasium.Env):
    """Each step returns what its attributes say."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, **result):
        self.observation_space = space or spaces.Box(0, 255, (2,), np.uint8)
        self.observation_space.seed(0)
        self.start = self.observation_space.sample()
        self.result = {"observation": self.start, "reward": 0.0, "terminated": False, "truncated": False, "info": {}}
        self.result.update(result)

    def reset(self, *, seed=None, options=None):
        return self.start, {}

    def step(self, action):
        return tuple(value() if callable(value) else value for value in self.result.values())


def pid(env):
    return os.getpid()


class Reads(Count):
    """Pays the first item of `data`."""

    def __init__(self, data):
        super().__init__(100)
        self.data = data

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.data[0]), *rest


class Fickle(gymnasium.Env):
    """Large observations, and infos whose keys and nesting change at every step. Each key keeps one type."""

    observation_space = spaces.Dict(picture=spaces.Box(0, 255, (200, 200), np.uint8), t=spaces.Discrete(99))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.rate = 0, self.np_random.choice([0.0, 0.3, 1.0])
        return self.observe(), self.info()

    def step(self, action):
        self.t += 1
        return self.observe(), float(action), self.np_random.random() < 0.2, self.t == 6, self.info()

    def observe(self):
        return {"picture": np.full((200, 200), self.np_random.integers(256), np.uint8), "t": self.t}

    def info(self, depth=0):
        x = self.np_random.normal()
        values = {"int": int(x * 1e9), "float": x, "half": np.float16(x), "bool": x > 0, "flag": np.bool_(x < 0)}
        values |= {"array": np.full((2, 3), x, np.float32), "zero_d": np.array(x), "byte": np.uint8(self.t)}
        if depth < 2:
            values["nested"] = self.info(depth + 1)
        info = {key: value for key, value in values.items() if self.np_random.random() < self.rate}
        if self.np_random.random() < 0.02:
            info["large"] = np.full(500, x)
        if self.np_random.random() < 0.03:
            info["text"] = f"step {self.t}"
        return info
