"""Environment wrappers. Each takes `env` first and can be rebuilt from `env.spec`."""

from envkit.wrappers.clip_reward import ClipReward as ClipReward
from envkit.wrappers.episodic_life import EpisodicLife as EpisodicLife
from envkit.wrappers.fire_on_life_loss import FireOnLifeLoss as FireOnLifeLoss
from envkit.wrappers.fire_reset import FireReset as FireReset
from envkit.wrappers.frame_stack import FrameStack as FrameStack
from envkit.wrappers.life_loss_penalty import LifeLossPenalty as LifeLossPenalty
from envkit.wrappers.max_and_skip import MaxAndSkip as MaxAndSkip
from envkit.wrappers.monitor import Monitor as Monitor
from envkit.wrappers.noop_reset import NoopReset as NoopReset
from envkit.wrappers.remove_time_limit import RemoveTimeLimit as RemoveTimeLimit
from envkit.wrappers.sticky_actions import StickyActions as StickyActions
from envkit.wrappers.time_limit import TimeLimit as TimeLimit
from envkit.wrappers.warp_frame import WarpFrame as WarpFrame
