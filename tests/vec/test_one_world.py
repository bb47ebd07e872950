"""What one env can see of the user's program, they all can."""

import importlib
import mmap
import multiprocessing
import os
import signal
import sys
import textwrap
import threading
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest

import envkit
from envkit.testing.envs import Count
from envkit.vec import SubprocVecEnv
from tests.vec.envs import Reads, pid
from tests.vec.test_processes import start

CONFIG = """
SIZE = 1
LIMITS = {"most": 1}
"""
GAME = """
import enum, threading
import numpy as np
import user_config
from user_config import LIMITS
from envkit.testing.envs import Count

class Tile: pass
class Mode(enum.Enum):
    SLOW, FAST = 1, 2

TILES = {}
WALL = Tile()
TILES["wall"] = WALL
EASY, HARD = {"pay": 1}, {"pay": 2}
CURRENT = EASY
MODE = Mode.SLOW
LOCK = threading.Lock()
NOISE = np.random.default_rng()
HOOK = None
STEPS = 0

def sparse(): return 0
def dense(): return 1
shaping = sparse
PICK = min
limit = LIMITS.get
RULES = {"steps": lambda: STEPS}

class Game(Count):
    gain = 1
    bonus = staticmethod(sparse)
    limits = LIMITS

    def __init__(self, easy=EASY):
        super().__init__()
        self.easy = easy

    @classmethod
    def tick(cls):
        global STEPS
        STEPS += 1

    def view(self):
        import user_late
        self.tick()
        return {
            "size": user_config.SIZE, "late": user_late.VALUE, "gain": self.gain, "mode": MODE is Mode.FAST,
            "limits": [LIMITS["most"], self.limits is LIMITS is user_config.LIMITS], "shaping": shaping(),
            "current": [CURRENT["pay"], CURRENT is HARD], "easy": [EASY["pay"], self.easy is EASY],
            "tiles": [sorted(TILES), TILES["wall"] is WALL], "ticks": RULES["steps"]() == STEPS > 7,
            "callables": [PICK(1, 2), limit("most"), self.bonus()],
        }

    def noise(self):
        return NOISE.random()
"""


@pytest.fixture
def game(tmp_path, monkeypatch):
    modules = {"user_config": CONFIG, "user_game": GAME, "user_late": "VALUE = 1"}
    for name, text in modules.items():
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("user_late")
    yield importlib.import_module("user_game")
    for name in modules:
        del sys.modules[name]


def test_settings_reach_every_env_and_a_restarted_one(game, backend):
    game.user_config.SIZE, sys.modules["user_late"].VALUE, game.Game.gain = 2, 3, 4
    game.LIMITS["most"], game.EASY["pay"], game.TILES["floor"] = 5, 6, game.Tile()
    game.CURRENT, game.MODE, game.shaping = game.HARD, game.Mode.FAST, game.dense
    game.PICK, game.Game.bonus, game.STEPS = max, staticmethod(game.dense), 7
    expected = game.Game().view()
    assert expected["ticks"] and expected["callables"] == [2, 5, 1]
    assert expected["current"] == [2, True] and expected["easy"] == [6, True] and expected["size"] == 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        envs = envkit.make_vec(game.Game, 3, backend=backend, workers=2, on_error="restart")
    with envs:
        assert envs.call("view") == (expected,) * 3
        assert len(set(envs.call("noise"))) == 3, "an unseeded generator stays each worker's own"
        if envs.backend in ("subproc", "ray"):
            game.Game.gain = 99
            os.kill(envs.apply(pid, 0)[0], signal.SIGKILL)
            with pytest.warns(RuntimeWarning, match="Restarting"):
                assert envs.call("view") == (expected,) * 3


def test_an_id_that_names_a_module_and_what_cannot_be_carried(game, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Game-v0", gymnasium.envs.registration.EnvSpec("Game-v0", "user_game:Game"))
    game.Game.gain, game.HOOK = 7, threading.Lock()
    with pytest.warns(RuntimeWarning, match=r"user_game\.HOOK cannot be carried") as caught:
        envs = SubprocVecEnv([lambda: gymnasium.make("Game-v0")])
    with envs:
        assert envs.get_attr("gain") == (7,) and len(caught) == 1


@pytest.fixture
def project(tmp_path, monkeypatch):
    files = {
        "__init__": "",
        "config": "PAY = 1",
        "learner": "",
        "world": """
            import sys
            from envkit.testing.envs import Count
            from .config import PAY
            _ready = False
            class World(Count):
                def __init__(self):
                    global _ready
                    if not _ready:
                        sys.native_library, _ready = True, True
                    super().__init__()
                    self.seen = PAY, sys.native_library, "user_project.learner" in sys.modules
        """,
    }
    (tmp_path / "user_project").mkdir()
    for name, text in files.items():
        (tmp_path / "user_project" / f"{name}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("user_project.learner")
    importlib.import_module("user_project.config").PAY = 5
    yield gymnasium.envs.registration.EnvSpec("World-v0", "user_project.world:World")
    for name in [name for name in sys.modules if name.startswith("user_project")]:
        del sys.modules[name]


def test_an_entry_point_that_the_caller_never_imported_gets_the_settings_and_no_other_module(project):
    with envkit.make_vec(project, backend="subproc") as envs:
        assert envs.get_attr("seen") == ((5, True, False),)


def test_a_flag_for_set_up_in_each_process_stays_behind(project, monkeypatch):
    monkeypatch.setattr(sys, "native_library", None, raising=False)
    envkit.make_env(project)
    with pytest.warns(RuntimeWarning, match=r"world\._ready cannot be carried"):
        envs = envkit.make_vec(project, backend="subproc")
    with envs:
        assert envs.get_attr("seen") == ((5, True, False),)


def test_a_change_to_gymnasiums_own_env_does_not_split_the_envs(monkeypatch):
    from gymnasium.envs.classic_control.acrobot import AcrobotEnv

    monkeypatch.setattr(AcrobotEnv, "LINK_MASS_1", 9.0)
    with envkit.make_vec("Acrobot-v1", 2, workers=2) as envs:
        assert envs.backend == "mixed" and envs.get_attr("LINK_MASS_1") == (9.0, 9.0)


@pytest.mark.parametrize(
    ("id", "options", "chosen"),
    [
        ("Pendulum-v1", {"env_kwargs": {"g": 1.0}, "wrappers": ["Float32"]}, "mixed"),
        ("Pendulum-v1", {"wrappers": [lambda env: env]}, "subproc"),
        ("FrozenLake-v1", {"env_kwargs": {"desc": ["SF", "FG"]}}, "subproc"),
        (Count, {}, "subproc"),
    ],
)
def test_auto_shares_with_the_caller_only_what_has_nothing_of_the_users(id, options, chosen):
    with envkit.make_vec(id, 2, workers=2, **options) as envs:
        assert envs.backend == chosen


def test_proxies_and_memory_maps_stay_shared(backend, tmp_path):
    if backend == "ray":
        pytest.skip("these belong to one machine")
    table = np.memmap(tmp_path / "table", np.float64, "w+", offset=8, shape=(4, 2))
    with multiprocessing.Manager() as manager:
        level = manager.list([1])
        data = [level, table[::-2, 1], level, table[3]]
        with envkit.make_vec(
            Reads, 4, backend=backend, workers=2, env_kwargs=lambda rank: {"data": data[rank]}
        ) as envs:
            envs.reset()
            level[0], table[3] = 7, (8, 9)
            assert envs.step([0] * 4)[1].tolist() == [7, 9, 7, 8]
            envs.apply(lambda env: env.unwrapped.data.fill(5), 3)
            assert table[3].tolist() == [5, 5]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_inherits_what_cannot_be_pickled(vec, game):
    shared = mmap.mmap(-1, 1)
    envs = vec([partial(Reads, shared)] * 2, "subproc", start_method="fork", on_error="restart")
    envs.reset()
    shared[0] = 3
    assert envs.step([0, 0])[1].tolist() == [3, 3]
    assert len(set(envs.apply(lambda env: np.random.random()))) == 2
    assert len(set(envs.apply(lambda env: sys.modules["user_game"].NOISE.random()))) == 2
    os.kill(envs.apply(pid, 1)[0], signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="Restarting env 1"):
        assert envs.step([0, 0])[3].tolist() == [False, True]


def test_a_script_that_forks_gets_its_own_classes_back_and_exits_without_close():
    script = start("""
        class Note: pass
        class Mine(Count):
            def note(self): return Note()
        envs = SubprocVecEnv([Mine] * 2, start_method="fork")
        print([type(note) is Note for note in envs.call("note")])
    """)
    assert script.communicate(timeout=120) == ("[True, True]\n", "")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="this needs two CPUs")
def test_openmp_binding_leaves_the_workers_the_jobs_cpus(monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    script = start("""
        before = os.sched_getaffinity(0)
        import torch
        with SubprocVecEnv([Count] * 2) as envs:
            print(envs.workers, envs.apply(lambda env: os.sched_getaffinity(0)) == (before, before))
    """)
    assert script.communicate() == ("2 True\n", "")
