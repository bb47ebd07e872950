"""What an env says in a worker reaches the caller, and an env can be debugged."""

import linecache
import logging
import os
import sys
import traceback
import warnings

import pytest

import envkit
from envkit.testing.envs import Count
from envkit.vec import SubprocVecEnv
from tests.vec.projects import Project, start


def stepping(act):
    """An env class that calls `act(env)` in each step. It is sent by value, so workers need not import pytest."""

    class Acts(Count):
        def step(self, action):
            act(self)
            return super().step(action)

    return Acts


def test_prints_records_and_warnings_arrive_with_their_step(backend, capsys, caplog):
    def talk(env):
        print("naïve", env.t)
        print("oops", file=sys.stderr)
        logging.getLogger("plant.valve").debug("hidden")
        logging.getLogger("plant.valve").info("opened %d%%", 5, extra={"valve": 3})
        warnings.warn("worn", DeprecationWarning, stacklevel=1)

    caplog.set_level(logging.INFO, "plant")
    with envkit.make_vec(stepping(talk), 2, backend=backend, workers=2) as envs:
        envs.reset()
        for t in range(2):
            caplog.clear()
            with pytest.warns(DeprecationWarning, match="worn") as caught:
                envs.step([0, 0])
            assert capsys.readouterr() == (f"naïve {t}\n" * 2, "oops\n" * 2)
            assert [(each.getMessage(), each.valve, each.funcName) for each in caplog.records] == [
                ("opened 5%", 3, "talk")
            ] * 2
            assert [each.filename for each in caught] == [__file__] * 2


def test_a_pool_and_close_bring_output_too(capsys):
    class Talks(stepping(lambda env: print("step"))):
        def close(self):
            print("close")

    with envkit.make_pool(Talks, 1, batch_size=1) as pool:
        pool.async_reset()
        pool.send([0], pool.recv()[-1]["env_id"])
        pool.recv()
        assert capsys.readouterr().out == "step\n"
    assert capsys.readouterr().out == "close\n"


def test_the_callers_filters_decide(isolated):
    def warn(env):
        warnings.warn(["ignored", "once", "once", "fatal"][env.t], stacklevel=1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        warnings.filterwarnings("ignore", "ignored")
        warnings.filterwarnings("error", "fatal", module=__name__)
        with envkit.make_vec(stepping(warn), 2, backend=isolated, workers=2, env_kwargs={"length": 9}) as envs:
            envs.reset()
            for _ in range(3):
                envs.step([0, 0])
            with pytest.raises(envkit.EnvError, match="UserWarning: fatal"):
                envs.step([0, 0])
    assert [str(each.message) for each in caught] == ["once"]


@pytest.mark.parametrize("end", [lambda: os._exit(3), lambda: __import__("time").sleep(60)], ids=["crash", "hang"])
def test_last_words_are_not_lost(end, capsys):
    with SubprocVecEnv([stepping(lambda env: (print("got here"), end()))], timeout=1) as envs:
        envs.reset()
        with pytest.raises(envkit.EnvError):
            envs.step([0])
        assert capsys.readouterr().out == "got here\n"


@pytest.mark.parametrize("method", [None, "spawn", "fork"][: 2 + hasattr(os, "fork")])
def test_nothing_is_said_twice_or_out_of_order(tmp_path, method):
    Project(tmp_path).write(
        user_game="""
        import logging, sys
        print("imported")
        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="root %(message)s")
        class Game(Count):
            def __init__(self):
                super().__init__()
                logging.basicConfig(format="ignored %(message)s")
                logging.getLogger("own").addHandler(logging.StreamHandler(sys.stdout))
                logging.getLogger("own").propagate = False
            def reset(self, **kwargs):
                logging.info("a"), logging.getLogger("own").warning("b"), print("c")
                return super().reset(**kwargs)
        """
    )
    code = f"""
        import user_game
        envs = SubprocVecEnv([user_game.Game] * 2, workers=2, start_method={method!r})
        print("built")
        envs.reset()
        print("reset")
    """
    printed, errors = start(code, tmp_path, PYTHONUNBUFFERED=None).communicate()
    assert (printed.splitlines(), errors) == (["imported", "built", *["root a", "b", "c"] * 2, "reset"], "")


def test_a_library_may_give_its_logger_a_class(tmp_path):
    Project(tmp_path).write(
        user_game="""
        import logging
        class Loud(logging.Logger):
            def shout(self, text): self.info(text.upper())
        logging.setLoggerClass(Loud)
        LOG = logging.getLogger("loud")
        """,
        user_main="""
        import logging, user_game
        from envkit.vec import SubprocVecEnv
        logging.basicConfig(format="%(message)s")
        user_game.LOG.setLevel("INFO")
        for method in (None, "fork")[: 1 + hasattr(__import__("os"), "fork")]:
            SubprocVecEnv([Count], start_method=method).apply(__import__("__main__").shout)
        """,
    )
    code = "shout = lambda env: __import__('user_game').LOG.shout('hey')\nimport user_main"
    assert start(code, tmp_path).communicate() == ("", "HEY\n" * (1 + hasattr(os, "fork")))


def test_a_logged_exception_keeps_its_traceback(caplog):
    def log(env):
        try:
            raise KeyError("valve")
        except KeyError:
            logging.getLogger("plant").exception("stuck", extra={"env": env})

    with SubprocVecEnv([stepping(log)]) as envs:
        envs.reset()
        envs.step([0])
    assert "stuck" in caplog.text and "KeyError: 'valve'" in caplog.text


def test_a_debugger_in_a_worker_points_to_dummy():
    with SubprocVecEnv([Count]) as envs:
        for stop in (lambda env: breakpoint(), lambda env: input(), lambda env: __import__("pdb").set_trace()):
            with pytest.raises(OSError, match="backend='dummy'"):
                envs.apply(stop)


def test_a_traceback_shows_the_lines_of_a_script_and_of_a_cell(monkeypatch):
    source = "def divide(env):\n    return 1 / 0  # In a cell.\n"
    monkeypatch.setitem(linecache.cache, "<cell-1>", (len(source), None, source.splitlines(True), "<cell-1>"))
    exec(compile(source, "<cell-1>", "exec"), cell := {"__name__": "__main__"})
    divide = cell["divide"]
    with SubprocVecEnv([stepping(lambda env: divide(env) + 1)]) as envs:
        envs.reset()
        with pytest.raises(envkit.EnvError, match=r"(?s)divide\(env\) \+ 1.*# In a cell"):
            envs.step([0])


def test_a_post_mortem_on_dummy_lands_in_the_env():
    with envkit.make_vec(stepping(lambda env: 1 / 0), backend="dummy") as envs:
        envs.reset()
        with pytest.raises(envkit.EnvError) as raised:
            envs.step([0])
    *_, (frame, _) = traceback.walk_tb(raised.tb)
    assert isinstance(frame.f_locals["env"], Count)
