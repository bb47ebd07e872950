"""`backend="thread"`, with envs that wait for a real server."""

import threading
import time
import urllib.request
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envkit
from tests.vec.envs import Count, Faulty, Gated

N = 12


class Chat(gymnasium.Env):
    """Says its action to a server, and observes the answer."""

    def __init__(self, url):
        self.observation_space = self.action_space = spaces.Text(20)
        self.url, self.client = url, urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def reset(self, *, seed=None, options=None):
        return "hello", {}

    def step(self, action):
        with self.client.open(self.url, action.encode(), timeout=60) as answer:
            return answer.read().decode(), 1.0, False, False, {}


@pytest.fixture
def server():
    """Answers slowly, in capitals. "together" is answered only when N are waiting, and "later" once it is let go."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            text = self.rfile.read(int(self.headers["Content-Length"])).decode()
            time.sleep(0.02)
            {"together": together.wait, "later": server.let_go.wait}.get(text, float)(60)
            self.send_response(500 if text == "fail" else 200)
            self.end_headers()
            self.wfile.write(text.upper().encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 4 * N

    with Server(("127.0.0.1", 0), Handler) as server:
        together, server.let_go = threading.Barrier(N), threading.Event()
        server.options = {"backend": "thread", "env_kwargs": {"url": f"http://127.0.0.1:{server.server_port}"}}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.let_go.set()
        server.shutdown()


def test_all_envs_wait_for_the_server_at_once(server):
    with envkit.make_vec(Chat, N, **server.options) as envs:
        envs.reset()
        assert envs.step(["together"] * N)[0] == ("TOGETHER",) * N
        assert envs.step([f"café {index}" for index in range(N)])[0] == tuple(f"CAFÉ {index}" for index in range(N))
        assert (envs.backend, envs.workers) == ("thread", N)


def test_a_pool_goes_on_while_the_server_keeps_one_env_waiting(server):
    with envkit.make_pool(Chat, 3, 2, **server.options) as pool:
        pool.async_reset()
        pool.recv(), pool.recv(timeout=60)
        pool.send(["later", "a", "b"], [0, 1, 2])
        for _ in range(3):
            observations, *_, infos = pool.recv()
            assert observations == ("A", "B") and infos["env_id"].tolist() == [1, 2]
            pool.send(["a", "b"], [1, 2])
        pool.recv()
        server.let_go.set()
        assert pool.recv(timeout=60)[0] == ("LATER",)


def test_an_env_whose_request_fails_is_rebuilt(server):
    with envkit.make_vec(Chat, 2, on_error="restart", **server.options) as envs:
        envs.reset()
        with pytest.warns(RuntimeWarning, match="Restarting env 1.*HTTP Error 500"):
            observations, _, _, truncated, _ = envs.step(["a", "fail"])
        assert observations == ("A", "hello") and truncated.tolist() == [False, True]
        assert envs.step(["b", "c"])[0] == ("B", "C")


@pytest.mark.filterwarnings("ignore:Restarting")
def test_an_env_never_leaves_its_thread(tmp_path):
    seen = [set(), set()]

    class Bound(Faulty):
        def __init__(self, index):
            self.seen = seen[index]
            super().__init__("raise", 2, tmp_path / str(index))

        def check(self, where):
            self.seen.add(threading.current_thread())
            super().check(where)

    with envkit.vec.VecEnv([partial(Bound, 0), partial(Bound, 1)], backend="thread", on_error="restart") as envs:
        envs.reset()
        for _ in range(3):
            envs.step([0, 0])
        envs.call("check", "call")
    (first,), (second,) = seen
    assert len({first, second, threading.current_thread()}) == 3
    first.join(60), second.join(60)
    assert not first.is_alive() and not second.is_alive()


def test_envs_follow_the_callers_numpy_settings(vec):
    with np.errstate(divide="raise"):
        envs = vec([Count], "thread")
    assert envs.apply(lambda env: np.geterr()["divide"]) == ("raise",)


def test_close_does_not_wait_for_ever_and_the_env_is_closed_when_it_returns(vec, tmp_path):
    closed = threading.Event()

    class Stuck(Gated):
        def close(self):
            closed.set()

    envs = vec([partial(Stuck, tmp_path / "open")], "thread")
    envs.reset()
    envs.step_async([0])
    with pytest.warns(RuntimeWarning, match="Env 0 was still in step"):
        envs.close(timeout=0.5)
    (tmp_path / "open").touch()
    assert closed.wait(60)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"timeout": 5}, "cannot end a thread"),
        ({"isolate_rng": True}, "belong to the process"),
        ({"worker_env": {}}, "worker"),
    ],
)
def test_what_threads_cannot_do_is_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        envkit.make_vec(Count, 2, backend="thread", **options)
