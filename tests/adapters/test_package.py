import subprocess
import sys

import gymnasium
import pytest

from envkit import adapters
from envkit.testing.envs import Count

TRAINERS = {"stable_baselines3", "sb3_contrib", "tianshou", "torchrl", "skrl", "dm_env", "torch", "ray"}


def test_importing_adapters_and_using_one_loads_no_other_trainer():
    code = f"""
import sys, envkit
from envkit.adapters import to_cleanrl, to_dm_env, to_sb3, to_tianshou
def loaded(): print(sorted({TRAINERS} & set(sys.modules)))
envs = envkit.make_vec("CartPole-v1", backend="dummy")
envkit.evaluate(lambda obs: [0], to_cleanrl(envs), 1); loaded()
to_sb3(envs); loaded()
"""
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines == ["[]", "['stable_baselines3', 'torch']"]


@pytest.mark.parametrize(
    ("adapter", "module", "extra"),
    [
        ("to_sb3", "stable_baselines3", "sb3"),
        ("to_tianshou", "tianshou", "tianshou"),
        ("to_torchrl", "torchrl", "torchrl"),
        ("to_dm_env", "dm_env", "dm-env"),
        ("to_rllib", "ray.rllib", "rllib"),
        ("SB3SubprocVecEnv", "stable_baselines3", "sb3"),
    ],
)
def test_a_missing_trainer_names_its_extra(monkeypatch, adapter, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        getattr(adapters, adapter)(None)


@pytest.mark.parametrize("adapter", [adapters.to_sb3, adapters.to_cleanrl])
def test_envs_that_cannot_give_real_transitions_are_refused(adapter):
    with pytest.raises(TypeError, match=f"{adapter.__name__} takes.*make_vec"):
        adapter(Count())
    with pytest.raises(ValueError, match="CartPoleVectorEnv in NEXT_STEP"):
        adapter(gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point"))


def test_everything_can_be_imported_without_the_trainers():
    code = "import sys; sys.modules['stable_baselines3'] = None; from envkit.adapters import *; to_sb3"
    subprocess.run([sys.executable, "-c", code], check=True)
