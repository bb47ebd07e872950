"""Each check must catch a vector env that is broken in its way."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from envkit.testing import ContractError, Count, Wander, check_vector_env

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED


def sync(mode=SAME, env=Wander, **options):
    return SyncVectorEnv([env] * 3, autoreset_mode=mode, **options)


class Changed(VectorWrapper):
    """Lets `change` edit each step's results in place."""

    def __init__(self, change, mode=SAME):
        super().__init__(sync(mode))
        self.change, self.steps = change, 0

    def step(self, actions):
        results = dict(zip(["obs", "rewards", "ends", "cuts", "infos"], super().step(actions), strict=True))
        self.steps += 1
        self.change(results, self)
        return tuple(results.values())


def observation_outside(results, _):
    results["obs"][1] += 5


def final_observation_outside(results, _):
    for index in np.flatnonzero(results["ends"]):
        results["infos"]["final_obs"][index] += 5


def rewards_in_a_column(results, _):
    results["rewards"] = results["rewards"][:, None]


def float_flags(results, _):
    results["cuts"] = results["cuts"].astype(float)


def short_mask(results, _):
    results["infos"]["_t"] = results["infos"]["_t"][:2]


def no_final_observation(results, _):
    results["infos"].pop("final_obs", None)


def pays_during_reset(results, _):
    results["rewards"] += 1


def global_noise(results, _):
    results["rewards"] += np.random.random()


def counts_for_ever(results, envs):
    results["rewards"] += envs.steps


def any_ending_clears_all(results, _):
    results["obs"] *= not results["ends"].any()


def never_ends(results, _):
    results["ends"][:] = results["cuts"][:] = False


def doubles_rewards(results, _):
    results["rewards"] *= 2


class BlanksOthersOnReset(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        others = ~options["reset_mask"] if options else []
        observations, infos = super().reset(seed=seed, options=options)
        observations[others] = 0
        return observations, infos


class KeepsActions(VectorWrapper):
    def reset(self, *, seed=None, options=None):
        self.last = np.zeros(3, int)
        return super().reset(seed=seed, options=options)

    def step(self, actions):
        late, self.last = self.last, actions
        return super().step(late)


def declaring(declared, mode):
    envs = VectorWrapper(sync(mode))
    envs.metadata = {"autoreset_mode": declared}
    return envs


@pytest.mark.parametrize(
    ("make", "check"),
    [
        (partial(Changed, observation_outside), "space"),
        (partial(Changed, final_observation_outside), "space"),
        (partial(Changed, rewards_in_a_column), "space"),
        (partial(Changed, float_flags), "space"),
        (partial(Changed, short_mask), "space"),
        (partial(Changed, no_final_observation), "autoreset"),
        (partial(Changed, pays_during_reset, NEXT), "autoreset"),
        (partial(declaring, NEXT, SAME), "autoreset"),
        (partial(declaring, SAME, NEXT), "autoreset"),
        (partial(declaring, None, NEXT), "autoreset"),
        (partial(Changed, global_noise), "seed"),
        (partial(sync, copy=False), "reuse"),
        (partial(sync, env=partial(Count, reuse=True)), "reuse"),
        (lambda: KeepsActions(sync()), "reuse"),
        (partial(Changed, counts_for_ever), "reset"),
        (partial(Changed, any_ending_clears_all), "isolation"),
        (lambda: BlanksOthersOnReset(sync(DISABLED)), "isolation"),
        (partial(Changed, never_ends, NEXT), "episodes"),
    ],
)
def test_a_broken_vector_env_fails_its_check(make, check):
    with pytest.raises(ContractError, match=f"The '{check}' check failed"):
        check_vector_env(make, examples=3, max_steps=12)


def test_a_reference_shows_what_no_other_check_can():
    make = partial(Changed, doubles_rewards)
    check_vector_env(make, examples=2)
    with pytest.raises(ContractError, match=r"The 'reference' check failed.*At call 1, reward "):
        check_vector_env(make, reference=sync, examples=2)


def test_a_check_can_be_skipped():
    check_vector_env(partial(sync, copy=False), skip="reuse", examples=2)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_gymnasiums_vector_env_passes_with_nested_spaces(mode):
    space = spaces.Dict(b=spaces.Box(-1, 1, (2,)), a=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]))
    check_vector_env(partial(sync, mode, partial(Wander, space, space, 4)), examples=2)


def test_refusals():
    with pytest.raises(TypeError, match="make must be a function"):
        check_vector_env(sync())
    with pytest.raises(TypeError, match="check_wrapper"):
        check_vector_env(Count)
