import dataclasses
import pickle

import numpy as np
import pytest

from envkit import AtariConfig
from envkit.atari import PROTOCOLS


def test_presets_describe_themselves():
    assert PROTOCOLS == ("deepmind", "gymnasium", "machado", "ram", "raw", "dopamine")
    assert tuple(str(AtariConfig.preset(name)) for name in PROTOCOLS) == PROTOCOLS
    assert AtariConfig() == AtariConfig.preset("deepmind")
    assert str(AtariConfig.preset("gymnasium", frame_stack=np.int64(2))) == "gymnasium with frame_stack=2"


def test_a_config_is_frozen_and_pickles():
    config = AtariConfig(width=64)
    assert {pickle.loads(pickle.dumps(config))} == {config}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.width = 84


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("observation", "grey"), ("grayscale", True), ("padding", "same"), ("width", 0), ("height", 10**6)),
        *(("frame_skip", 0), ("frame_skip", None), ("frame_stack", -1), ("noop_max", 1.5), ("episodic_life", "no")),
        *(("repeat_action_probability", 2), ("full_action_space", "no"), ("max_frames", 0), ("max_frames", 2**31)),
        *(("fire_on_life_loss", True), ("noop_max", 10**12), ("frame_skip", 10**12), ("frame_stack", 10**12)),
        *(("clip_reward", "False"), ("fire_reset", [0]), ("fire_on_life_loss", None), ("full_action_space", "no")),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        AtariConfig.preset("deepmind", **{name: value})


def test_unknown_names_get_the_known_ones():
    with pytest.raises(ValueError, match="'deepmind', 'gymnasium'"):
        AtariConfig.preset("nature")
    with pytest.raises(TypeError, match="frame_skip"):
        AtariConfig.preset("deepmind", frameskip=2)
