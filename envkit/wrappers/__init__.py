"""Environment wrappers. Each takes `env` first and can be rebuilt from `env.spec`."""

from gymnasium.wrappers import ClipAction, FlattenObservation

from envkit.wrappers.action_chunk import ActionChunk
from envkit.wrappers.channels_first import ChannelsFirst
from envkit.wrappers.clip_reward import ClipReward
from envkit.wrappers.delayed_reward import DelayedReward
from envkit.wrappers.episodic_life import EpisodicLife
from envkit.wrappers.fire_on_life_loss import FireOnLifeLoss
from envkit.wrappers.fire_reset import FireReset
from envkit.wrappers.float32 import Float32
from envkit.wrappers.frame_stack import FrameStack
from envkit.wrappers.life_loss_penalty import LifeLossPenalty
from envkit.wrappers.mask_observation import MaskObservation
from envkit.wrappers.max_and_skip import MaxAndSkip
from envkit.wrappers.monitor import Monitor
from envkit.wrappers.noop_reset import NoopReset
from envkit.wrappers.normalize import Normalize
from envkit.wrappers.one_hot_observation import OneHotObservation
from envkit.wrappers.previous_action import PreviousAction
from envkit.wrappers.random_start import RandomStart
from envkit.wrappers.record_trajectory import RecordTrajectory, Trajectory
from envkit.wrappers.remove_time_limit import RemoveTimeLimit
from envkit.wrappers.rescale_action import RescaleAction
from envkit.wrappers.rescale_observation import RescaleObservation
from envkit.wrappers.scale_frame import ScaleFrame
from envkit.wrappers.scale_reward import ScaleReward
from envkit.wrappers.snapshot_start import SnapshotStart
from envkit.wrappers.step_penalty import StepPenalty
from envkit.wrappers.sticky_actions import StickyActions
from envkit.wrappers.time_limit import TimeLimit
from envkit.wrappers.time_limit_penalty import TimeLimitPenalty
from envkit.wrappers.time_observation import TimeObservation
from envkit.wrappers.warp_frame import WarpFrame

__all__ = [
    "ActionChunk",
    "ChannelsFirst",
    "ClipAction",
    "ClipReward",
    "DelayedReward",
    "EpisodicLife",
    "FireOnLifeLoss",
    "FireReset",
    "FlattenObservation",
    "Float32",
    "FrameStack",
    "LifeLossPenalty",
    "MaskObservation",
    "MaxAndSkip",
    "Monitor",
    "NoopReset",
    "Normalize",
    "OneHotObservation",
    "PreviousAction",
    "RandomStart",
    "RecordTrajectory",
    "RemoveTimeLimit",
    "RescaleAction",
    "RescaleObservation",
    "ScaleFrame",
    "ScaleReward",
    "SnapshotStart",
    "StepPenalty",
    "StickyActions",
    "TimeLimit",
    "TimeLimitPenalty",
    "TimeObservation",
    "Trajectory",
    "WarpFrame",
]
