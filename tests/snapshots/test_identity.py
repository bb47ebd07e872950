"""What a deep copy would lose: the identity of a module's objects, shared memory, and generators not yet made."""

import array
import ctypes
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from numpy.lib.stride_tricks import sliding_window_view

import envkit
from envkit.testing import Wander, check_snapshot
from tests.snapshots import tiles
from tests.snapshots.replaying import assert_replays, started
from tests.snapshots.tiles import NOTHING, is_wall

UP, IDLE, RESTING, ORIGIN = (0, 1), "not moving", "resting", np.zeros(2)
PLAYER, VISITS = tiles.Tile(), []


def user_env(hold, pay, **attributes):
    """An env that holds `hold()`, and pays `pay(what it holds)`."""

    class User(Wander):
        def __init__(self):
            super().__init__()
            self.held = hold()

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(pay(self.held)), *rest

    return type("Mine", (User,), attributes)


def local_sentinel():
    empty = object()
    return user_env(lambda: [empty], lambda held: held[0] is empty)()


class Piece:
    CAPTURED = object()

    def __init__(self):
        self.square = self.CAPTURED

    def is_captured(self):
        return self.square is self.CAPTURED


CONSTANTS = {
    "imported": user_env(lambda: NOTHING, lambda held: held is NOTHING),
    "through a module": user_env(lambda: [tiles.FLOOR], lambda held: tiles.FLOOR in held),
    "in a helper": user_env(lambda: np.array([vars(tiles)["WALL"]]), lambda held: is_wall(held[0])),
    "in a table": user_env(lambda: tiles.KINDS["water"][0], lambda held: held is tiles.KINDS["water"][0]),
    "as keys": user_env(lambda: {tiles.WALL: 1, tiles.KEY: 2}, lambda held: held[tiles.WALL] == held[tiles.KEY] - 1),
    "values": user_env(lambda: [UP, IDLE, ORIGIN], lambda h: h[0] is UP and h[1] is IDLE and h[2] is ORIGIN),
    "a word": user_env(lambda: [RESTING], lambda held: held[0] is RESTING),
    "in a set": user_env(lambda: list(tiles.TREASURES), lambda held: id(held[0]) in map(id, tiles.TREASURES)),
    "of a class": user_env(Piece, lambda held: held.is_captured()),
    "of a closure": local_sentinel,
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_is_still_itself(name):
    env, new = started(CONSTANTS[name]()), CONSTANTS[name]()
    for target in (new, env):
        envkit.restore(target, pickle.loads(pickle.dumps(envkit.snapshot(env))))
        assert target.step(0)[1] == 1


@pytest.mark.parametrize("backend", ["dummy", "subproc"])
def test_constants_in_workers(backend):
    with envkit.make_vec(CONSTANTS["in a table"], 2, backend="subproc", workers=1) as envs:
        state = envkit.snapshot(started(envs))
    with envkit.make_vec(CONSTANTS["in a table"], 2, backend=backend, workers=1) as envs:
        envkit.restore(envs, state)
        assert envs.step([0, 0])[1].tolist() == [1, 1]


def test_a_scripts_constants_open_in_its_next_run_and_its_other_variables_are_left_alone(tmp_path):
    script = """
import pickle, sys, envkit, envkit.testing
WALL, mine = object(), [sys.argv[1]]
class Grid(envkit.testing.Count):
    def step(self, action):
        return self.tile is WALL
env = Grid()
if sys.argv[1] == "save":
    env.tile, env.notes = WALL, mine
    sys.stdout.buffer.write(pickle.dumps(envkit.snapshot(env)))
else:
    envkit.restore(env, pickle.load(sys.stdin.buffer))
    assert env.step(0) and (env.notes, mine) == (["save"], ["load"])
"""
    run = partial(subprocess.check_output, cwd=Path(envkit.__file__).parents[1])
    run([sys.executable, "-c", script, "load"], input=run([sys.executable, "-c", script, "save"]))


def test_a_modules_object_that_the_env_holds_and_changes_is_put_back():
    def pay(held):
        held[0].health += 1
        held[1].append(PLAYER)
        return PLAYER.health + len(VISITS)

    PLAYER.health, VISITS[:] = 0, []
    env = started(user_env(lambda: (PLAYER, VISITS), pay)(), 3)
    state = envkit.snapshot(env)
    assert [env.step(0)[1] for _ in range(2)] == [8, 10]
    envkit.snapshots.check_fit(env, state)
    assert PLAYER.health == 5
    envkit.restore(env, state)
    assert [env.step(0)[1] for _ in range(2)] == [8, 10] and VISITS[0] is PLAYER


def test_a_constant_that_appears_after_the_first_snapshot_is_still_itself(monkeypatch):
    env = started(user_env(lambda: [0, 0], lambda h: h[0] is tiles.KINDS.get("ice") and h[1] is tiles.FLOOR)())
    envkit.snapshot(env)
    monkeypatch.setitem(tiles.KINDS, "ice", tiles.Tile())
    for _ in range(2):
        monkeypatch.setattr(tiles, "FLOOR", tiles.Tile())
        env.held = [tiles.KINDS["ice"], tiles.FLOOR]
        envkit.restore(env, envkit.snapshot(env))
        assert env.step(0)[1] == 1


def test_a_generator_keeps_its_spare_word_and_its_children():
    def pay(held):
        return held[0].integers(99, dtype=np.uint32) + np.random.default_rng(held[1]._seed_seq.spawn(1)[0]).random()

    def hold():
        generator = np.random.default_rng(np.random.SeedSequence(5, spawn_key=[2], pool_size=8))
        return generator, generator.bit_generator

    assert_replays(user_env(hold, pay))


def test_closures_of_one_function_stay_apart():
    def counting(step):
        total = [0]
        return lambda reward: total.append(total.pop() + step) or reward * total[0]

    assert_replays(lambda: TransformReward(TransformReward(Wander(), counting(1)), counting(2)))


def write_then_read(held):
    held[0][0] += 1
    return sum(np.ravel(np.asarray(held[1])).tolist())


class Tagged(np.ndarray):
    pass


def tensors(share):
    return lambda: share(pytest.importorskip("torch").zeros(6))


def pair(whole, share):
    return lambda: share(whole())


SHARED = {
    "tensor views": tensors(lambda t: (t[2:4], t)),
    "overlapping tensors": tensors(lambda t: (t[2:], t[:5].view(5, 1).t())),
    "tensor and array": tensors(lambda t: (t.numpy()[1:], t)),
    "parameter": tensors(lambda t: (t[1:], [sys.modules["torch"].nn.Parameter(t, requires_grad=False)])),
    "windows": pair(lambda: np.zeros(6), lambda a: (a[2:], sliding_window_view(a, 3))),
    "reversed": pair(lambda: np.zeros(9), lambda a: (a[4::-2], a[1:6])),
    "objects": pair(lambda: np.zeros((3, 2), object), lambda a: (a[1], a[:, 0])),
    "subclass": pair(lambda: np.zeros(6), lambda a: (a[2:].view(Tagged), a)),
    "records": pair(lambda: np.zeros(3, "f8,f8"), lambda a: (a["f1"], a.view("f8"))),
}


@pytest.mark.parametrize("name", SHARED)
def test_memory_stays_shared(name):
    env, new = started(user_env(SHARED[name], write_then_read)(), 3), user_env(SHARED[name], write_then_read)()
    envkit.restore(new, envkit.snapshot(env))
    rewards = [new.step(0)[1] for _ in range(2)]
    assert rewards == [env.step(0)[1] for _ in range(2)] and rewards[1] > rewards[0] > 3
    assert list(map(type, new.held)) == list(map(type, env.held))


@pytest.mark.parametrize(
    "hold",
    [
        tensors(lambda t: ((half := t.bfloat16()), half[1:])),
        tensors(lambda t: (t.detach().requires_grad_(), t)),
        pair(lambda: np.zeros(6), lambda a: (np.ma.array(a, copy=False), a)),
        pair(lambda: bytearray(4), lambda b: (b, np.frombuffer(b, np.uint8))),
        pair(lambda: array.array("d", [0, 0]), lambda b: (np.frombuffer(b)[1:], b)),
        pair(lambda: bytearray(4), lambda b: (b, ctypes.c_int.from_buffer(b))),
    ],
)
def test_sharing_that_cannot_be_rebuilt_is_refused(hold):
    with pytest.raises(envkit.SnapshotError, match=r"Mine\.held.*shares memory"):
        envkit.snapshot(user_env(hold, len)())


def test_a_table_and_its_slices():
    pandas = pytest.importorskip("pandas")

    def hold():
        prices = pandas.DataFrame({"ticker": list("abcd"), "close": [1.0, 2, 3, 4]}, index=list("wxyz"))
        return prices, prices.iloc[1:3], prices["ticker"]

    new = user_env(hold, len)()
    envkit.restore(new, envkit.snapshot(user_env(hold, len)()))
    assert all(restored.equals(original) for restored, original in zip(new.held, hold(), strict=True))


def test_the_attributes_of_an_array_subclass_are_kept():
    env, new = (user_env(lambda: np.zeros(2).view(Tagged), len)() for _ in range(2))
    env.held.unit = "m"
    envkit.restore(new, envkit.snapshot(env))
    assert new.held.unit == "m"


@pytest.mark.parametrize(
    ("hold", "pay"),
    [
        (partial(spaces.Box, 0, 1), lambda held: held.sample()[0]),
        (lambda: {"deep": spaces.Tuple([spaces.Discrete(99)])}, lambda held: held["deep"].sample()[0]),
        (Wander, lambda held: held.np_random.random()),
    ],
)
def test_a_generator_that_was_never_used_replays(hold, pay):
    check_snapshot(user_env(hold, pay), 10)


def test_a_surface_that_the_env_observes_is_restored():
    pygame = pytest.importorskip("pygame")

    def hold():
        canvas = pygame.Surface((5, 3), pygame.SRCALPHA)
        return canvas.subsurface((1, 1), (2, 2)), canvas, pygame.Surface((3, 3), 0, 8)

    def pay(held):
        held[0].fill((1, 2, 3, 4), special_flags=pygame.BLEND_RGBA_ADD)
        return sum(held[1].get_at((2, 2)))

    check_snapshot(user_env(hold, pay), 10)
