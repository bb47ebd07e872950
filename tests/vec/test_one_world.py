"""Workers run the user's program as it was at the build, or the difference is named."""

import contextlib
import logging
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from functools import partial

import cloudpickle
import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings, strategies

import envkit
from envkit.testing.envs import Count
from envkit.vec import SubprocVecEnv
from tests.vec.envs import Reads, pid
from tests.vec.projects import Project, linux, restart, start

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
METHODS = pytest.mark.parametrize("method", [None, "spawn"])
CONFIG = """
SIZE = 1
LIMITS = {"most": 1}
"""
GAME = """
import enum, threading
import user_config
from user_config import LIMITS

class Tile: pass
class Mode(enum.Enum):
    SLOW, FAST = 1, 2

TILES = {}
WALL = Tile()
TILES["wall"] = WALL
EASY, HARD = {"pay": 1}, {"pay": 2}
CURRENT = EASY
LEFT, RIGHT = object(), object()
SIDE = LEFT
MODE = Mode.SLOW
GUARDED = {"lock": threading.Lock(), "words": {"a", "b", "c", "d"}}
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
            "callables": [PICK(1, 2), limit("most"), self.bonus()], "side": SIDE is RIGHT,
        }
"""
PAYS = "class Game(Count):\n    def view(self):\n        return {}"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield (project := Project(tmp_path))
    project.forget()


def views(env, n=2, **options):
    """What `view` returns in workers, which must start without a warning."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with envkit.make_vec(env, n, backend="subproc", workers=n, **options) as envs:
            return list(envs.call("view"))


def test_values_reach_every_env_and_a_restarted_one(project, backend):
    game = project.load(user_config=CONFIG, user_late="VALUE = 1", user_game=GAME)
    game.user_config.SIZE, sys.modules["user_late"].VALUE, game.Game.gain = 2, 3, 4
    game.LIMITS["most"], game.EASY["pay"], game.TILES["floor"] = 5, 6, game.Tile()
    game.CURRENT, game.MODE, game.shaping, game.SIDE = game.HARD, game.Mode.FAST, game.dense, game.RIGHT
    game.PICK, game.Game.bonus, game.STEPS = max, staticmethod(game.dense), 7
    expected = game.Game().view()
    assert expected["ticks"] and expected["side"] and expected["callables"] == [2, 5, 1]
    assert expected["current"] == [2, True] and expected["easy"] == [6, True] and expected["size"] == 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        envs = envkit.make_vec(game.Game, 3, backend=backend, workers=2, on_error="restart")
    with envs:
        assert envs.call("view") == (expected,) * 3
        if envs.backend in ("subproc", "ray"):
            game.Game.gain = 99
            restart(envs)
            assert envs.call("view") == (expected,) * 3


DERIVED = """
import dataclasses, functools, user_config

def scaled(by):
    return lambda f: functools.wraps(f)(lambda: f() * by)

@scaled(user_config.SIZE)
def decorated(): return 1
@functools.cache
def cached(): return user_config.SIZE
@dataclasses.dataclass
class Options:
    size: int = user_config.SIZE
FROM_CACHE = {cache}

class Game(Count):
    def view(self, default=user_config.SIZE):
        return [default, decorated(), Options().size, FROM_CACHE, user_config.SIZE]
"""


def test_a_value_set_before_an_import_reaches_what_the_import_makes_of_it(project):
    project.load(user_config=CONFIG).SIZE = 5
    enum = "import enum\nclass Level(enum.Enum):\n    TOP = user_config.SIZE\n"
    game = project.load(user_game=DERIVED.format(cache="cached()") + enum)
    with envkit.make_vec(game.Game, backend="subproc") as envs:
        assert envs.call("view") == ([5] * 5,)
        assert envs.apply(lambda env: (game.Level.TOP.value, game.cached())) == ((5, 5),)


def test_a_value_set_after_an_import_does_not(project):
    enum = "import enum\nclass Level(enum.Enum):\n    TOP = user_config.SIZE\n"
    game = project.load(user_config=CONFIG, user_game=DERIVED.format(cache="cached()") + enum)
    game.user_config.SIZE = 5
    assert views(game.Game, 1) == [game.Game().view()] == [[1, 1, 1, 1, 5]]


def test_patched_and_deleted_members_of_a_class(project):
    game = project.load(
        user_game="""
        class Base(Count):
            bonus = 1
        class Game(Base):
            bonus = 2
            def __init__(self):
                super().__init__()
                self.size = 1
            @property
            def pay(self): return 1
            def view(self): return self.size, self.pay, self.bonus
        """
    )
    original = game.Game.__init__

    def init(self):
        original(self)
        self.size += 10

    game.Game.__init__, game.Game.pay = init, property(lambda self: 7)
    del game.Game.bonus
    assert views(game.Game, 1) == [(11, 7, 1)]


@pytest.mark.parametrize("late", [False, True])
def test_what_imports_add_to_another_module_is_there_once(project, late):
    plugin = "import user_config\nassert {late} or not user_config.NAMES\nuser_config.NAMES.append('plugin')"
    game = f"""
        import user_config{"" if late else ", user_plugin"}
        class Game(Count):
            def view(self):
                import user_plugin
                return user_config.NAMES
    """
    game = project.load(user_config="NAMES = []", user_plugin=plugin.format(late=late), user_game=game)
    game.user_config.NAMES.append("script")
    assert views(game.Game, 1) == [["plugin", "script"]]


def test_an_entry_point_that_the_caller_never_imported_adds_to_the_values_and_imports_no_more(project):
    world = """
        import sys
        from . import config
        config.PAY += 1
        class Game(Count):
            def view(self): return config.PAY, "user_package.learner" in sys.modules
    """
    project.write(user_package__DOT__world=world)
    project.load(user_package__DOT__learner="", user_package__DOT__config="PAY = 1").PAY = 5
    assert views(gymnasium.envs.registration.EnvSpec("Game-v0", "user_package.world:Game"), 1) == [(6, False)]


def test_an_edit_between_the_import_and_the_build_is_not_run(project):
    game = project.load(user_game="PAY = 1\n" + PAYS.format("PAY + 1"))
    project.write(user_game="# A new line.\nPAY = 100\n" + PAYS.format("PAY + 100") + "\n    def reset(self): 1 / 0")
    with envkit.make_vec(game.Game, backend="subproc") as envs:
        envs.reset()
        assert envs.call("view") == (2,)


@METHODS
def test_a_restart_has_the_code_variables_and_folder_of_the_build(project, monkeypatch, method):
    game = """
        import os
        class Game(Count):
            def view(self):
                import user_late
                return 1, user_late.PAY, os.environ["USER_PAY"], os.path.basename(os.getcwd())
    """
    project.write(user_late="PAY = 1", user_game=game)
    monkeypatch.setenv("USER_PAY", "1")
    monkeypatch.chdir(project.folder)
    spec = gymnasium.envs.registration.EnvSpec("Game-v0", "user_game:Game")
    with envkit.make_vec(spec, 2, workers=2, on_error="restart", start_method=method) as envs:
        assert envs.call("view") == (expected := ((1, 1, "1", project.folder.name),) * 2)
        project.write(user_late="PAY = 100", user_game=game.replace("return 1", "return 100"))
        monkeypatch.setenv("USER_PAY", "100")
        monkeypatch.chdir(project.folder.parent)
        for _ in range(2):
            restart(envs)
            assert envs.call("view") == expected


def test_a_restart_has_the_code_that_a_worker_imported_in_the_step_that_it_died_in(project):
    game = """
        import os, pathlib
        class Game(Count):
            def step(self, action):
                import user_late
                pathlib.Path(user_late.__file__).write_text("PAY = 100")
                os._exit(1)
            def view(self):
                import user_late
                return user_late.PAY
    """
    project.write(user_late="PAY = 1")
    with envkit.make_vec(project.load(user_game=game).Game, on_error="restart") as envs:
        envs.reset()
        with pytest.warns(RuntimeWarning, match="Restarting"):
            envs.step([0])
        assert envs.call("view") == (1,)


def test_a_module_with_the_name_of_a_standard_one_is_the_users(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "turtle", raising=False)
    game = project.load(turtle="import random\nPAY, DICE = 1, random.Random(0)\n" + PAYS.format("PAY, DICE.random()"))
    game.PAY = 5
    first, second = views(game.Game, seed=0)
    assert first[0] == second[0] == 5 and first[1] != second[1]


@pytest.mark.parametrize("dice", ["turtle.DICE", "KIT.dice"])
def test_a_generator_is_found_through_such_a_module(project, monkeypatch, dice):
    monkeypatch.delitem(sys.modules, "turtle", raising=False)
    project.write(turtle="import random, typing\nDICE = random.Random(0)\nclass Kit(typing.NamedTuple): dice: object")
    source = "import turtle\nKIT = turtle.Kit(turtle.DICE)\n" + PAYS.format(f"{dice}.random()")
    first, second = views(project.load(user_game=source).Game, seed=0)
    assert first != second


def change_a_hook(project):
    (game := project.load(user_game="HOOK = None\n" + PAYS.format("HOOK is not None"))).HOOK = threading.Lock()
    return game.Game, r"user_game\.HOOK .*lock"


def change_beside_an_event(project):
    game = project.load(user_game="import threading\nALL = [threading.Event()]\n" + PAYS.format("len(ALL) == 2"))
    game.ALL.append(1)
    return game.Game, r"user_game\.ALL"


def change_a_shared_value(project):
    source = "import multiprocessing\nLEVEL = multiprocessing.Value('i')\n" + PAYS.format("LEVEL.value == 5")
    (game := project.load(user_game=source)).LEVEL.value = 5
    return game.Game, r"user_game\.LEVEL"


def edit_an_enum(project):
    source = "import enum\nclass Level(enum.Enum):\n    TOP = {}\n" + PAYS.format("Level.TOP.value == 1")
    game = project.load(user_game=source.format(1))
    project.write(user_game=source.format(2))
    return game.Game, r"user_game\.Level .*enum"


def edit_a_cached_function(project):
    source = "import functools\n@functools.cache\ndef pay(): return {}\n" + PAYS.format("pay()")
    game = project.load(user_game=source.format(True))
    project.write(user_game=source.format(False))
    return game.Game, r"user_game\.pay"


def break_the_file(project):
    game = project.load(user_game=PAYS.format(True))
    project.write(user_game="def (")
    return game.Game, "(?s)cannot be imported.*SyntaxError"


def change_a_module_that_the_constructor_imports(project):
    project.load(user_late="HOOK = None").HOOK = threading.Lock()
    init = (
        "\n    def __init__(self):\n        super().__init__()\n        import user_late\n        self.late = user_late"
    )
    return project.load(user_game=PAYS.format("self.late.HOOK is not None") + init).Game, r"user_late\.HOOK"


def pass_what_cannot_be_loaded(project):
    game = project.load(user_game=PAYS.format(True) + "\nclass Odd:\n    def __reduce__(self): return int, ('odd',)")
    odd = game.Odd()
    return lambda: odd and game.Game(), "cannot be loaded in a worker.*odd"


@pytest.mark.parametrize(
    "change",
    [
        pass_what_cannot_be_loaded,
        change_a_hook,
        change_a_shared_value,
        change_beside_an_event,
        edit_an_enum,
        edit_a_cached_function,
        break_the_file,
        change_a_module_that_the_constructor_imports,
    ],
)
def test_a_difference_keeps_auto_in_the_caller_and_stops_a_named_back_end(project, change):
    env, difference = change(project)
    with pytest.warns(Warning, match=difference), envkit.make_vec(env, 2, workers=2) as envs:
        assert envs.backend == "dummy" and envs.call("view") == (True, True)
    with pytest.raises((TypeError, envkit.EnvError), match=difference):
        envkit.make_vec(env, 2, backend="subproc")


def test_a_difference_in_a_module_that_the_env_never_imports_does_not_count(project):
    project.load(user_learner="RUN = None").RUN = threading.Lock()
    assert views(project.load(user_game=PAYS.format(1)).Game, 1) == [1]


def test_a_large_value_is_carried_and_is_looked_at_only_if_the_env_imports_its_module(project):
    class Untouched:
        def __reduce__(self):
            raise SystemExit("This was looked at.")

    project.load(user_data="ROWS = [[row] for row in range(50_000)]").ROWS[25_000] = Untouched()
    game = project.load(user_game="import numpy\nTABLE = numpy.zeros(2_000_000)\n" + PAYS.format("TABLE.sum()"))
    game.TABLE[1_000_000] = 4
    assert views(game.Game) == [4, 4]


def test_a_changed_array_that_is_too_large_to_carry_is_a_difference(project):
    game = project.load(user_game="import numpy\nTABLE = numpy.zeros(9_000_000)\n" + PAYS.format("TABLE[-1]"))
    assert views(game.Game, 1) == [0]
    game.TABLE[-1] = 4
    with pytest.raises(TypeError, match=r"user_game\.TABLE .*64 MiB"):
        views(game.Game, 1)


def test_an_alias_of_a_value_whose_copy_is_never_quite_equal(project):
    config = """
        class Clock:
            ticks = 0
            def __setstate__(self, state): self.ticks = state["ticks"] + 1
        CLOCK = Clock()
    """
    game = project.load(user_config=config, user_game="from user_config import CLOCK\n" + PAYS.format("CLOCK.ticks"))
    game.CLOCK.ticks = 5
    assert views(game.Game, 1) == [6]


def test_what_modules_commonly_hold_is_no_difference(project):
    source = """
        import abc, collections, contextlib, ctypes, dataclasses, enum, functools, logging, os, pathlib, queue, re, sys
        import threading, time, typing
        from os import environ
        from random import random
        import numpy as np
        from numpy.random import rand
        from gymnasium import spaces
        LOG, STARTED, HERE, WORD = logging.getLogger(__name__), time.time(), pathlib.Path(__file__), re.compile("a+")
        JOBS, LOCAL, DONE, T = queue.Queue(), threading.local(), threading.Event(), typing.TypeVar("T")
        SPACE, TABLE, Pair = spaces.Box(0, 1), np.eye(9)[::2], collections.namedtuple("Pair", "a b")
        CHAIN = None
        for _ in range(5000): CHAIN = [CHAIN]
        class Side(enum.Flag):
            LEFT, RIGHT = 1, 2
        @dataclasses.dataclass(slots=True)
        class Options:
            sizes: list[int] = dataclasses.field(default_factory=list)
        class Shape(abc.ABC, typing.Generic[T]):
            @abc.abstractmethod
            def area(self): ...
            @functools.cached_property
            def name(self): return "shape"
        @functools.singledispatch
        def show(value, file=sys.stderr): return value
        @contextlib.contextmanager
        def paused(): yield
        class Game(Count):
            def view(self): return STARTED, random(), rand(), environ is os.environ
    """
    game = project.load(user_game=source)
    game.show(game.Side.LEFT | game.Side.RIGHT), game.random(), game.rand()
    first, second = views(game.Game)
    assert first[0] == second[0] == game.STARTED and first[3] and first[1] != second[1] and first[2] != second[2]


def test_a_cache_with_a_lock_an_executor_and_a_handler_that_have_been_used_are_no_difference(project):
    source = """
        import concurrent.futures, logging.handlers, threading, time
        HANDLER = logging.handlers.RotatingFileHandler(__file__ + ".log", delay=True)
        class Cache:
            def __init__(self): self.lock, self.entries, self.made = threading.RLock(), {}, time.time()
        CACHE, POOL = Cache(), concurrent.futures.ThreadPoolExecutor(1)
        class Game(Count):
            def view(self):
                with CACHE.lock:
                    return CACHE.entries, CACHE.made, POOL.submit(int, "3").result()
    """
    game = project.load(user_game=source)
    game.CACHE.entries["map"] = 2
    game.HANDLER.emit(logging.makeLogRecord({}))
    with contextlib.closing(game.HANDLER), game.POOL, game.CACHE.lock:
        assert [game.Game().view()] == views(game.Game, 1) == [({"map": 2}, game.CACHE.made, 3)]


@settings(max_examples=1)
@given(strategies.none())
def test_a_class_in_a_module_that_pytest_rewrote_and_that_has_property_tests(nothing):
    assert views(InThisFile, 1) == [1]


def test_a_module_that_is_registered_to_go_by_value_is_not_imported(project):
    game = project.load(user_game=PAYS.format(1))
    project.write(user_game="raise ImportError")
    cloudpickle.register_pickle_by_value(game)
    try:
        assert views(game.Game, 1) == [1]
    finally:
        cloudpickle.unregister_pickle_by_value(game)


class InThisFile(Count):
    def view(self):
        assert self.length
        return 1


SET_UP = """
import sys
{flag} = False
def set_up():
    global {flag}
    sys.native_library = {flag} = True
class Game(Count):
    def __init__(self):
        global {flag}
        if not {flag}:
            {how}
        super().__init__()
        self.library = sys.native_library
"""


def test_a_flag_for_set_up_in_each_process_stays_behind_or_is_listed(project, monkeypatch):
    monkeypatch.setattr(sys, "native_library", None, raising=False)
    direct = project.load(user_direct=SET_UP.format(flag="_ready", how="sys.native_library = _ready = True")).Game
    helped = project.load(user_helped=SET_UP.format(flag="ready", how="set_up()")).Game
    direct(), helped()
    with pytest.warns(RuntimeWarning, match=r"user_direct\._ready cannot be carried"):
        envs = SubprocVecEnv([direct])
    with envs:
        assert envs.get_attr("library") == (True,)
    with pytest.raises(envkit.EnvError, match=r"user_helped\.ready"):
        SubprocVecEnv([helped])
    with pytest.raises(envkit.EnvError, match=r"user_helped\.ready"):
        SubprocVecEnv([lambda: __import__("user_helped").Game()])


def test_state_that_the_script_left_in_an_installed_package_points_to_fork(tmp_path):
    pytest.importorskip("absl")
    Project(tmp_path).write(
        user_game="""
        from absl import flags
        FLAGS = flags.FLAGS
        flags.DEFINE_integer("size", 1, "")
        class Game(Count):
            def __init__(self): super().__init__(FLAGS.size)
        """
    )
    code = "import user_game; user_game.FLAGS(['', '--size=3']); SubprocVecEnv([user_game.Game])"
    errors = start(code, tmp_path).communicate()[1]
    assert "UnparsedFlagAccessError" in errors and "start_method='fork'" in errors


@pytest.mark.parametrize(("wrappers", "chosen"), [([], "mixed"), ([lambda env: env], "subproc")])
def test_a_change_to_gymnasiums_own_env_holds(monkeypatch, wrappers, chosen):
    from gymnasium.envs.classic_control.acrobot import AcrobotEnv

    monkeypatch.setattr(AcrobotEnv, "LINK_MASS_1", 9.0)
    with envkit.make_vec("Acrobot-v1", 2, workers=2, wrappers=wrappers) as envs:
        assert envs.backend == chosen and envs.get_attr("LINK_MASS_1") == (9.0, 9.0)


@pytest.mark.parametrize(
    ("id", "options", "chosen"),
    [
        ("Pendulum-v1", {"env_kwargs": {"g": 1.0}, "wrappers": ["Float32"]}, "mixed"),
        ("FrozenLake-v1", {"env_kwargs": {"desc": ["SF", "FG"]}}, "subproc"),
        (Count, {}, "subproc"),
    ],
)
def test_auto_shares_with_the_caller_only_what_has_nothing_of_the_users(id, options, chosen):
    with envkit.make_vec(id, 2, workers=2, **options) as envs:
        assert envs.backend == chosen


@METHODS
def test_workers_follow_the_interpreters_settings_and_agree_on_the_hash_seed(method):
    code = f"""
        import numpy as np
        np.seterr(over="raise")
        sys.setrecursionlimit(4321)
        look = lambda env: (sys.flags.optimize, np.geterr()["over"], sys.getrecursionlimit(), hash("word"))
        print(set(SubprocVecEnv([Count] * 2, workers=2, start_method={method!r}).apply(look)))
    """
    fixed = start("print(hash('word'))", PYTHONHASHSEED="0").communicate()[0].strip()
    printed = start(code, flags=["-O"], PYTHONHASHSEED=None).communicate()
    assert printed == (f"{{(1, 'raise', 4321, {fixed})}}\n", "")


def test_torchs_settings_and_shared_tensors_reach_workers_and_restarts(project):
    torch = pytest.importorskip("torch")
    game = project.load(
        user_game="import torch\nTABLE = torch.arange(3.0)\n" + PAYS.format("torch.ones(1).dtype, TABLE")
    )
    game.TABLE[0] = 9
    level, model = torch.zeros(4).share_memory_(), torch.nn.Linear(1, 1).share_memory()

    def build(level, model):
        env = game.Game()
        env.look = lambda: (level.tolist(), model.bias.item())
        return env

    make = partial(envkit.make_vec, build, 2, env_kwargs={"level": level[1::2], "model": model}, on_error="restart")
    torch.set_default_dtype(torch.float64)
    try:
        with make(backend="dummy") as here, make(workers=2) as there:
            restart(there)
            level[3], model.bias.data[0] = 7, 2
            assert here.call("look") == there.call("look") == (([0, 7], 2),) * 2
            assert [(dtype, table.tolist()) for dtype, table in there.call("view")] == [(torch.float64, [9, 1, 2])] * 2
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_config_is_resolved_in_the_caller(isolated):
    omegaconf = pytest.importorskip("omegaconf")
    omegaconf.OmegaConf.register_new_resolver("run", lambda key: f"/runs/{key}", replace=True)
    config = omegaconf.OmegaConf.create(
        {"env": {"bad": "${nowhere}", "logs": [{"folder": "${run:logs}"}], "n": "${n}"}, "n": 3}
    )
    omegaconf.OmegaConf.set_readonly(config, True)
    with envkit.make_vec(lambda: Reads(config.env), backend=isolated) as envs:
        look = lambda env: (env.unwrapped.data.logs[0].folder, env.unwrapped.data.n)  # noqa: E731
        assert envs.apply(look) == (("/runs/logs", 3),)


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


@METHODS
def test_worker_env_is_set_before_the_imports_and_the_scripts_values_still_hold(project, method):
    game = project.load(user_game="import os\nGPU, PAY = os.environ.get('USER_GPU'), 1\n" + PAYS.format("GPU, PAY"))
    game.PAY = 5
    options = {"worker_env": lambda worker: {"USER_GPU": worker}, "on_error": "restart", "start_method": method}
    with envkit.make_vec(game.Game, 3, workers=2, **options) as envs:
        restart(envs, 2)
        assert envs.call("view") == (("0", 5), ("1", 5), ("1", 5))
    assert "USER_GPU" not in os.environ


def test_worker_env_needs_workers_and_text():
    with envkit.make_vec("CartPole-v1", worker_env={"USER_GPU": "3"}) as envs:
        assert envs.apply(lambda env: os.environ["USER_GPU"]) == ("3",)
    with pytest.raises(ValueError, match="worker_env"):
        envkit.make_vec(Count, backend="dummy", worker_env={"USER_GPU": "3"})
    for bad in ("USER_GPU=3", {"USER_GPU": None}, lambda worker: None):
        with pytest.raises(TypeError, match="worker_env"):
            envkit.make_vec(Count, worker_env=bad)


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_inherits_what_cannot_be_pickled(vec):
    shared = mmap.mmap(-1, 1)
    envs = vec([partial(Reads, shared)] * 2, "subproc", start_method="fork", on_error="restart")
    envs.reset()
    shared[0] = 3
    assert envs.step([0, 0])[1].tolist() == [3, 3]
    assert len(set(envs.apply(lambda env: np.random.random()))) == 2
    os.kill(envs.apply(pid, 1)[0], signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="Restarting env 1"):
        assert envs.step([0, 0])[3].tolist() == [False, True]


@needs_fork
def test_a_script_that_forks_gets_its_own_classes_back_and_exits_without_close():
    script = start("""
        import atexit
        atexit.register(print, "once")
        class Note: pass
        class Mine(Count):
            def note(self): return Note()
        envs = SubprocVecEnv([Mine] * 2, start_method="fork")
        print([type(note) is Note for note in envs.call("note")])
    """)
    assert script.communicate(timeout=120) == ("[True, True]\nonce\n", "")


@linux
def test_openmp_binding_leaves_the_workers_the_jobs_cpus():
    pytest.importorskip("torch")
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("this needs two CPUs")
    code = """
        before = os.sched_getaffinity(0)
        import torch
        with SubprocVecEnv([Count] * 2) as envs:
            print(envs.workers, envs.apply(lambda env: os.sched_getaffinity(0)) == (before, before))
    """
    assert start(code, OMP_PROC_BIND="true").communicate() == ("2 True\n", "")
