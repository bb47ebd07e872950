"""Snapshots that earlier releases stored."""

import gzip
import pickle
import threading
from importlib.metadata import version

import numpy as np
import pytest

import envkit
from envkit import wrappers
from envkit.introspection.layers import layers
from envkit.logs.writer import LogWriter
from envkit.testing.envs import Count
from tests.snapshots import released
from tests.snapshots.replaying import assert_replays

SIMULATORS = {"atari": ("ale-py", "0.12.1"), "mujoco": ("mujoco", "4.2.0"), "pettingzoo": ("mpe2", "1.2.0")}


@pytest.mark.skipif(np.__version__.startswith("1."), reason="The sample holds pickles of NumPy 2.")
@pytest.mark.parametrize(
    ("format", "name"), [(format, name) for format in (1, 2) for name in released.builders(format)]
)
def test_a_released_snapshot_goes_on_identically(format, name):
    package, release = SIMULATORS.get(name.split()[0], ("numpy", np.__version__))
    pytest.importorskip(package.replace("-", "_"))
    if version(package) != release:
        pytest.skip(f"The sample is of {package} {release}.")
    state, expected = pickle.loads(gzip.decompress((released.SAMPLES / f"layers-v{format}.pickle.gz").read_bytes()))[
        name
    ]
    assert state["version"] == format
    with released.builders(format)[name]() as env, released.builders(format)[name]() as new:
        envkit.restore(env, state)
        envkit.restore(new, envkit.snapshot(env))
        for played in (released.play(env, 60), released.play(new, 60)):
            np.testing.assert_equal(played, expected)


@pytest.mark.skipif(np.__version__.startswith("1."), reason="The sample holds pickles of NumPy 2.")
def test_a_released_run_logs_the_endings_of_wrappers_and_reports_them_after_a_seeded_reset(tmp_path):
    state, expected = pickle.loads(gzip.decompress((released.SAMPLES / "layers-v2.pickle.gz").read_bytes()))["rewards"]
    with released.builders(2)["rewards"]() as env:
        monitor = next(layer for layer in layers(env) if isinstance(layer, wrappers.Monitor))
        monitor._writer = LogWriter(tmp_path)
        envkit.restore(env, state)
        np.testing.assert_equal(released.play(env, 60), expected)
        assert any(step[3] and not step[4] for step in expected)
        assert len(envkit.load_results(tmp_path)) == sum(step[2] or step[3] for step in expected)
        env.reset(seed=0)
        assert all(step[4] for step in released.play(env, 60) if step[3])


@pytest.mark.skipif(np.__version__.startswith("1."), reason="The sample holds pickles of NumPy 2.")
def test_a_released_snapshot_of_a_users_subclass_is_upgraded_too():
    state, expected = pickle.loads(gzip.decompress((released.SAMPLES / "layers-v2.pickle.gz").read_bytes()))["pictures"]
    env = released.BUILDERS["pictures"]()
    monitor = next(layer for layer in layers(env) if isinstance(layer, wrappers.Monitor))
    monitor.__class__ = type("Monitor", (wrappers.Monitor,), {"__module__": "mine"})
    next(layer for layer in state["layers"] if layer["name"] == "Monitor")["origin"] = "mine"
    envkit.restore(env, state)
    np.testing.assert_equal(released.play(env, 60), expected)


def test_ignores_add_up_over_base_classes():
    class Locked(wrappers.RandomStart):
        envkit_ignores = ("lock",)

    env, new = Locked(Count()), Locked(Count())
    env.lock, sampler = threading.Lock(), new._sampler
    envkit.restore(new, envkit.snapshot(env))
    assert new._sampler is sampler and not hasattr(new, "lock")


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
