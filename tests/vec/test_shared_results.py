"""Results come through shared columns and lent slabs, and are still those of Gymnasium's SyncVectorEnv."""

import contextlib
import copy
import itertools
import os
import sys
import time
import tracemalloc
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import envkit
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv
from envkit.vec.memory.info_columns import ROW_BYTES, InfoColumns
from envkit.vec.memory.states import States
from envkit.vec.process import waking
from envkit.vec.process.channel import Channel
from tests.vec.conftest import with_threads
from tests.vec.envs import Faulty, Fickle, Says, Walk
from tests.vec.same import assert_same

N = 4
HABITS = st.sampled_from(["drop", "keep", "keep a view", "overwrite", "forget all", "reset some", "step some"])
BROADCASTS = pytest.mark.skipif(not waking.is_supported(), reason="steps are messages here")


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
@with_threads
def test_whatever_the_infos_are_and_the_caller_does_with_its_batches(vec, backend, mode):
    ours, theirs = vec([Fickle] * N, backend, autoreset=mode), SyncVectorEnv([Fickle] * N, autoreset_mode=mode)

    @settings(max_examples=20)
    @given(st.integers(0, 999), st.lists(HABITS, min_size=12, max_size=24))
    def play(seed, habits):
        assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
        kept, chance = [], np.random.default_rng(seed)
        for habit in habits:
            actions = chance.integers(3, size=N)
            result, expected = ours.step(actions), copy.deepcopy(theirs.step(actions))
            assert_same(result, expected)
            if habit == "keep":
                kept.append((result, expected))
            elif habit == "keep a view":
                kept.append((result[0]["picture"][1:, 5], expected[0]["picture"][1:, 5]))
            elif habit == "forget all":
                kept.clear()
            elif habit != "drop":
                for array in (*result[0].values(), *result[1:4]):
                    array.fill(1)
            if habit == "reset some":
                mask = np.arange(N) == seed % N
                assert_same(ours.reset(options={"reset_mask": mask}), theirs.reset(options={"reset_mask": mask}))
            elif habit == "step some":
                assert_same(ours.step_masked(actions, np.zeros(N, bool))[0], expected[0])
            for mine, other in kept:
                assert_same(mine, other)

    play()


def test_no_step_is_lost_while_some_workers_send_messages_and_others_do_not(vec):
    class Wordy(Walk):
        def step(self, action):
            *result, info = super().step(action)
            return *result, info | ({"text": "x" * 500_000} if self.np_random.random() < 0.005 else {})

    ours, theirs = vec([Wordy] * 3, "subproc", workers=3, seed=0), DummyVecEnv([Wordy] * 3, seed=0)
    ours.reset(), theirs.reset()
    for _ in range(1500):
        assert ours.step([1] * 3)[1].tolist() == theirs.step([1] * 3)[1].tolist()


@BROADCASTS
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_is_slow_to_set_its_flag_does_not_miss_the_next_step(monkeypatch):
    set_state = States.set

    def late(self, envs, state):
        time.sleep(0.05 * (os.getpid() != caller and 0 in envs))  # As if the scheduler had put this worker aside.
        set_state(self, envs, state)

    caller = os.getpid()
    monkeypatch.setattr(States, "set", late)
    with envkit.vec.SubprocVecEnv(
        [partial(Says, info={"text": "sent" * ROW_BYTES}, reward=1.0)] * 2, workers=2, start_method="fork"
    ) as envs:
        envs.reset()
        assert [envs.step(np.zeros(2, int))[1].tolist() for _ in range(4)] == [[1, 1]] * 4


@BROADCASTS
@pytest.mark.parametrize("info", [{}, {"lives": 3}, {"phase": "walk", "seen": [1, None]}])
def test_an_ordinary_step_sends_no_message(vec, monkeypatch, info):
    class Telling(Count):
        def step(self, action):
            return *super().step(action)[:4], info

    envs = vec([lambda: envkit.wrappers.Monitor(Telling(2))] * N, "subproc")
    envs.reset()
    received, receive = [], Channel.receive
    with monkeypatch.context() as patch:
        patch.setattr(Channel, "send", None)
        patch.setattr(Channel, "receive", lambda self: received.append(receive(self)) or received[-1])
        episodes = [len(envkit.finished_episodes(envs.step(np.zeros(N, int))[4])) for _ in range(4)]
    assert episodes == [0, N, 0, N] and not any(received)


@BROADCASTS
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_lent_batch_is_its_holders_own_after_a_fork_and_after_close():
    envs = envkit.vec.SubprocVecEnv([Fickle] * N, seed=0)
    envs.reset()
    batch = envs.step(np.zeros(N, int))[0]["picture"]
    expected, (read_end, write_end) = batch.copy(), os.pipe()
    assert not batch.flags.owndata
    if (child := os.fork()) == 0:
        batch[0] = ~expected[0]
        os.read(read_end, 1)
        os._exit(int(not np.array_equal(batch[1:], expected[1:])))
    assert_same(batch, expected)
    del batch
    last = [envs.step(np.zeros(N, int))[0]["picture"].sum() for _ in range(5)] and envs.step(np.zeros(N, int))[0]
    expected = copy.deepcopy(last)
    os.write(write_end, b"x")
    assert os.waitpid(child, 0)[1] == 0
    envs.close()
    assert_same(last, expected)
    os.close(read_end), os.close(write_end)


@BROADCASTS
@pytest.mark.filterwarnings("ignore:.*fork")
def test_another_thread_may_fork_while_a_step_looks_for_a_slab():
    def fork_in_the_loop(frame, event, _):
        if frame.f_code.co_name == "free_slab" and "number" in frame.f_locals:
            os.waitpid(os.fork() or os._exit(0), 0)
        return fork_in_the_loop if frame.f_code.co_name == "free_slab" else None

    with envkit.vec.SubprocVecEnv([Fickle] * N, seed=0) as envs:
        envs.reset()
        batch, before = envs.step(np.zeros(N, int))[0]["picture"], sys.gettrace()
        expected = batch.copy()
        sys.settrace(fork_in_the_loop)
        try:
            assert not envs.step(np.zeros(N, int))[0]["picture"].flags.owndata
        finally:
            sys.settrace(before)
        assert_same(batch, expected)


def test_an_envs_own_keys_are_never_taken_for_envkits():
    info = {"restarted": True, "env_id": 7, "final_obs": 8, "final_info": 9, "x": 1, "_x": 2}
    with DummyVecEnv([partial(Says, info=info)] * 2, autoreset="next_step") as envs:
        envs.reset()
        infos = envs.step([0, 0])[4]
        assert infos["restarted"].all() and envs.restarts is None
        assert [infos[key][0] for key in ("final_info", "x", "_x", "env__x")] == [9, 1, True, 2]
    with envkit.vec.Pool([partial(Says, info=info)] * 2, 2, backend="dummy", on_error="restart") as pool:
        pool.async_reset()
        pool.send([0, 0], pool.recv()[4]["env_id"])
        infos = pool.recv()[4]
        assert infos["env_id"].tolist() == [0, 1] and not {"restarted", "final_obs", "final_info"} & set(infos)
        assert [infos[f"env_{key}"][1] for key in list(info)[:4]] == [True, 7, 8, 9]


@pytest.mark.filterwarnings("ignore:Restarting")
@pytest.mark.parametrize(("where", "placeholder"), [(2, True), ("autoreset", False)])
def test_the_restart_signal(tmp_path, where, placeholder):
    with DummyVecEnv([Faulty, partial(Faulty, "raise", where, tmp_path / "once")], on_error="restart") as envs:
        envs.reset()
        signals = [envs.step([0, 0]) and envs.restarts for _ in range(7)]
    ((restarted, placeholders),) = [signal for signal in signals if signal is not None]
    assert restarted.tolist() == [False, True] and placeholders.tolist() == [False, placeholder]


def test_text_on_either_side_of_a_rows_size_leaves_the_next_row_whole(vec, backend):
    class Growing(Count):
        def step(self, action):
            return *super().step(action)[:4], {"text": "x" * (ROW_BYTES - 50 + self.t)}

    envs = vec([partial(Growing, 99)] * 3, backend)
    envs.reset()
    for size in range(ROW_BYTES - 49, ROW_BYTES + 5):
        assert envs.step([0] * 3)[4]["text"].tolist() == ["x" * size] * 3


def test_a_layout_is_never_read_from_a_row_that_is_being_written():
    columns = InfoColumns(2, np.zeros, 1)
    for _ in range(2):
        columns.write(0, {"goal": 1})
        columns.write(1, {"cost": 7})
    columns.ids[0] = columns.ids[1]  # As a pool's worker leaves it for a moment.
    assert columns.batch(np.array([1]))["cost"].tolist() == [7]


@with_threads
def test_a_call_returns_each_value_as_it_was(vec, backend):
    envs = vec([Faulty] * 3, backend)
    arrays = [np.ones(3, bool), np.zeros((2, 2), ">f4"), np.array(2.5), np.zeros(0), np.ones(ROW_BYTES)]
    others = [7, 2**70, True, np.float32(0.1), np.True_, None, "text", [1, 2], {}, {"a": {"b": np.ones(2)}, "c": 1.5}]
    for values in [*([value] * 3 for value in arrays + others), arrays[:3], others[:3]]:
        envs.set_attr("gain", values)
        for found in [envs.get_attr("gain") for _ in range(3)]:  # A layout gets its columns when it comes again.
            assert list(map(type, found)) == list(map(type, values))
            assert_same(list(found), values)


def test_an_array_in_an_info_keeps_its_byte_order_from_the_first_step(vec, backend):
    envs = vec([partial(Says, info={"sensor": np.array([1, 2], ">i2")})] * 2, backend)
    envs.reset()
    for _ in range(3):
        assert_same(envs.step([0, 0])[4]["sensor"], np.array([[1, 2]] * 2, ">i2"))


def test_keys_that_keep_changing_take_no_more_and_more_memory():
    keys = map(str, itertools.count())
    fns = [partial(Says, info=lambda: {next(keys): 1.0}), partial(Says, info={"text": "hello"})]
    with DummyVecEnv(fns, isolate_rng=False) as envs:
        envs.reset()
        tracemalloc.start()
        held = []
        for _ in range(4):  # In the first round, caches of a fixed size fill.
            for _ in range(600):
                envs.step([0, 0])
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert np.diff(held).min() < 600 * 50


@pytest.mark.parametrize("layouts", [2, 40])
def test_many_envs_with_their_own_keys(layouts):
    fns = [partial(Says, info={f"own {i % layouts}": i, "all": {"flag": np.bool_(i % 2)}}) for i in range(40)]
    with DummyVecEnv(fns) as ours, contextlib.closing(SyncVectorEnv(fns)) as theirs:
        ours.reset(), theirs.reset()
        for _ in range(3):
            assert_same(ours.step([0] * 40)[4], theirs.step([0] * 40)[4])


@BROADCASTS
def test_dropping_a_lent_batch_runs_no_code_that_could_swallow_ctrl_c(vec):
    envs = vec([Fickle] * N, "subproc")
    envs.reset()
    batch, ran = envs.step(np.zeros(N, int))[0], []
    assert not batch["picture"].flags.owndata
    sys.setprofile(lambda frame, event, _: ran.append(frame.f_code) if event == "call" else None)
    del batch
    sys.setprofile(None)
    assert not ran
