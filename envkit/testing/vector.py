"""One call that checks a vector env, in whichever autoreset mode it has."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from envkit.spaces import row
from envkit.testing._search import RESET, STEP, Checker, Plan, Results, built, ended
from envkit.testing._values import brief, difference


def check_vector_env(
    make: Callable[[], VectorEnv],
    *,
    reference: Callable[[], VectorEnv] | None = None,
    examples: int = 10,
    max_steps: int = 1000,
    skip: Collection[str] = (),
    ignore_info: Collection[str] = (),
) -> None:
    """Play generated action sequences through a vector env, and raise `ContractError` if it fails a check.

    Each run has one seed, and goes on until every env has ended two episodes, and a few steps more.
    The mode is read from `metadata["autoreset_mode"]`; when it is disabled, ended envs get a partial reset.

    - "space": batches and `final_obs` are in their spaces, rewards are finite, flags are bool, and masks fit.
    - "autoreset": the mode is declared. In same-step mode exactly the ended envs have `final_obs` and `final_info`,
      and in other modes none does. In next-step mode, the step after an ending has reward 0 and no flag.
    - "seed": a second vector env gives the same run from the same seed.
    - "reuse": what a call returned never changes later, and the caller may overwrite it, or its own actions.
    - "reset": a vector env that has been used gives the same run as a new one.
    - "isolation": an env's results depend neither on other envs' actions nor on their resets.
    - "reference": `reference()` gives the same run.
    - "episodes": an episode ended, for otherwise the other checks have not seen an ending.

    Args:
        make: A function that builds a new vector env, wrappers included. Each run builds four.
        reference: A function that builds a vector env which must give the same bits, such as a `SyncVectorEnv`
            of single-env wrappers. Only this shows that nothing leaks across an automatic reset.
        examples: How many runs to generate.
        max_steps: The most steps in a run.
        skip: Names of checks to leave out. Running statistics must skip "reset" and "isolation", and
            `copy=False` must skip "reuse".
        ignore_info: Info keys that may differ between runs. The wall-clock `infos["episode"]["t"]` always may.
    """
    checker = _Checker(make, reference, max_steps, skip, ignore_info)
    with checker.build() as envs:
        action_space = envs.single_action_space
        if not isinstance((envs.metadata or {}).get("autoreset_mode"), AutoresetMode):
            checker.fail("autoreset", "metadata['autoreset_mode'] must be a gymnasium.vector.AutoresetMode.")
    checker.check(action_space, examples)


def _built(name: str, make: Any) -> closing[VectorEnv]:
    return built(name, make, VectorEnv, "a gymnasium.vector.VectorEnv (check_wrapper takes single envs)")


def _mode(envs: VectorEnv) -> AutoresetMode:
    return AutoresetMode((envs.metadata or {}).get("autoreset_mode", AutoresetMode.NEXT_STEP))


class _Checker(Checker):
    names = ("space", "autoreset", "seed", "reuse", "reset", "isolation", "reference", "episodes")

    def __init__(self, make: Callable[[], VectorEnv], reference: Any, *options: Any) -> None:
        super().__init__(*options)
        self.build, self.reference = partial(_built, "make", make), reference

    def check_more(self, envs: VectorEnv, plan: Plan, first: list[Results]) -> None:
        if self.wants("isolation") and envs.num_envs > 1:
            self.check_isolation(plan, first)
        if self.reference is not None:
            build = partial(_built, "reference", self.reference)
            self.replay("reference", "It differs from the reference.", build, plan, first)

    def calls(self, envs: VectorEnv, plan: Plan, only: int | None = None) -> Iterator[Results]:
        """With `only`, every other env takes random actions in place of the plan's."""
        n, space = envs.num_envs, deepcopy(envs.single_action_space)
        space.seed(plan.seed)
        yield dict(zip(RESET, envs.reset(seed=plan.seed), strict=True))
        episodes, steps_left = np.zeros(n, int), plan.cut
        for step in range(self.max_steps):
            planned = [plan.actions[(step + index) % len(plan.actions)] for index in range(n)]
            chosen = [action if only in (None, index) else space.sample() for index, action in enumerate(planned)]
            empty: Any = create_empty_array(space, n)
            actions = concatenate(space, deepcopy(chosen), empty)
            results = dict(zip(STEP, envs.step(actions), strict=True), action=actions)
            done = ended(results)
            yield results
            episodes += done
            steps_left -= bool(episodes.min() >= 2)
            if steps_left == 0:
                break
            if done.any() and _mode(envs) is AutoresetMode.DISABLED:
                yield dict(zip(RESET, envs.reset(options={"reset_mask": done}), strict=True))

    def check_call(self, envs: VectorEnv, now: Results, before: Results, at: str) -> None:
        n, infos = envs.num_envs, now["info"]
        for name, kinds in [("reward", "fiu"), ("terminated", "b"), ("truncated", "b")]:
            if name in now and not (_is_column(now[name], n, kinds) and np.isfinite(now[name]).all()):
                wanted = "bools" if kinds == "b" else "finite numbers"
                self.fail("space", f"{at}, {name} is {brief(now[name])}, not an array of {n} {wanted}.")
        if isinstance(infos, dict):
            self.check_masks(infos, n, f"{at}, info")
            for index in np.flatnonzero(infos.get("_final_obs", ()) if "final_obs" in infos else ()):
                name = f"{at}, env {index}'s final_obs"
                self.contains("space", name, infos["final_obs"][index], envs.single_observation_space)
        if before:
            self.check_order(envs, before, now, at)

    def check_masks(self, infos: dict[str, Any], n: int, where: str) -> None:
        for key, values in infos.items():
            if f"_{key}" in infos and not _is_column(infos[f"_{key}"], n, "b"):
                self.fail("space", f"{where}['_{key}'] is {brief(infos[f'_{key}'])}, not a mask of {n} bools.")
            if isinstance(values, dict):
                self.check_masks(values, n, f"{where}[{key!r}]")

    def check_order(self, envs: VectorEnv, before: Results, now: Results, at: str) -> None:
        mode = _mode(envs)
        if "reward" not in now:
            for index in np.flatnonzero(~ended(before)).tolist():
                old, new = (row(envs.single_observation_space, one["observation"], index) for one in (before, now))
                if found := difference(old, new, where="its observation"):
                    self.fail("isolation", f"{at}, a reset of other envs changed env {index}: {found}.")
            return
        nobody = np.zeros(envs.num_envs, bool)
        expected = ended(now) if mode is AutoresetMode.SAME_STEP else nobody
        for key in ("final_obs", "final_info"):
            found_for = now["info"].get(f"_{key}", ~nobody) if key in now["info"] else nobody
            if not np.array_equal(found_for, expected):
                message = f"{at}, the mask of {key} is {found_for}, but in {mode.name} mode it must be {expected}."
                self.fail("autoreset", message)
        if mode is AutoresetMode.NEXT_STEP and "reward" in before:
            for index in np.flatnonzero(ended(before) & (ended(now) | (now["reward"] != 0))).tolist():
                message = f"{at}, env {index} is being reset, so its reward must be 0 and its flags False."
                self.fail("autoreset", message)

    def check_isolation(self, plan: Plan, first: list[Results]) -> None:
        with self.build() as envs:
            index = plan.cut % envs.num_envs
            runs: list[Any] = [first, map(deepcopy, self.calls(envs, plan, only=index))]
            one, other = ([_share(envs, results, index) for results in run if "reward" in results] for run in runs)
        steps = min(len(one), len(other))
        advice = f"Env {index}'s results change with the other envs' actions (only steps are counted as calls here)."
        self.compare("isolation", advice, one[:steps], other[:steps])


def _share(envs: VectorEnv, results: Results, index: int) -> dict[str, Any]:
    share = {name: results[name][index] for name in ("reward", "terminated", "truncated")}
    share["observation"] = row(envs.single_observation_space, results["observation"], index)
    if "final_obs" in results["info"] and ended(results)[index]:
        share["final_obs"] = results["info"]["final_obs"][index]
    return share


def _is_column(value: Any, n: int, kinds: str) -> bool:
    return isinstance(value, np.ndarray) and value.shape == (n,) and value.dtype.kind in kinds
