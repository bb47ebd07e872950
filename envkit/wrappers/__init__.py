"""Environment wrappers. Each takes `env` first and can be rebuilt from `env.spec`."""

from envkit.wrappers.frame_stack import FrameStack as FrameStack
from envkit.wrappers.remove_time_limit import RemoveTimeLimit as RemoveTimeLimit
from envkit.wrappers.time_limit import TimeLimit as TimeLimit
