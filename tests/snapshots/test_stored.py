"""Snapshots that earlier releases stored, and the declarations that let later ones open today's."""

import gzip
import pickle
from importlib.metadata import version

import numpy as np
import pytest

import envkit
from envkit import wrappers
from envkit.testing.envs import Count
from envkit.wrappers._base import Wrapper
from tests.snapshots import released
from tests.snapshots.replaying import assert_replays, started


@pytest.mark.skipif(np.__version__.startswith("1."), reason="The sample holds pickles of NumPy 2.")
@pytest.mark.parametrize("name", released.BUILDERS)
def test_a_snapshot_of_the_first_release_goes_on_identically(name):
    if name.startswith("atari") and version("ale-py") != "0.12.1":
        pytest.skip("The sample is of ale-py 0.12.1.")
    state, expected = pickle.loads(gzip.decompress(released.SAMPLES.read_bytes()))[name]
    assert state["version"] == 1
    with released.BUILDERS[name]() as env, released.BUILDERS[name]() as new:
        envkit.restore(env, state)
        envkit.restore(new, envkit.snapshot(env))
        for played in (released.play(env, 60), released.play(new, 60)):
            for step in played if name == "rewards" else ():
                if step[3] and step[4][1] == 6:  # That release did not report an episode that a wrapper ended.
                    step[4] = []
            np.testing.assert_equal(played, expected)


class Renamed(Wrapper):
    """DelayedReward as a later release might have it."""

    __module__ = "envkit.elsewhere"
    _envkit_name, _envkit_version = "DelayedReward", 2
    _envkit_state = {"cents": "_cents"}  # noqa: RUF012

    def __init__(self, env, delay):
        super().__init__(env, delay=delay)
        self._cents = 0

    def _envkit_upgrade(self, state, version):
        return {"cents": 100 * state["owed"]}


def test_a_layer_may_be_renamed_and_change_its_state():
    old, new = started(wrappers.DelayedReward(Count(9), 5), 3), Renamed(Count(9), 5)
    envkit.restore(new, envkit.snapshot(old))
    assert new._cents == 300 and not {"_owed", "_steps", "_delay"} & vars(new).keys()
    with pytest.raises(envkit.SnapshotError, match="DelayedReward was saved by a later release"):
        envkit.restore(old, envkit.snapshot(new))


def test_a_subclass_keeps_its_own_state_and_the_settings_that_it_changes():
    class Slowing(wrappers.DelayedReward):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            self._delay = self.resets
            return super().reset(**options)

    assert_replays(lambda: Slowing(Count(5), 1))


def test_a_public_setting_that_was_changed_is_restored():
    env, new = wrappers.StickyActions(Count()), wrappers.StickyActions(Count())
    env.probability = 0.9
    envkit.restore(new, envkit.snapshot(env))
    assert new.probability == 0.9
