"""One call that checks a vector env, in whichever autoreset mode it has."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array

from envkit.spaces import row
from envkit.testing._search import Checker, Plan, Results
from envkit.testing._values import brief, difference

_RESET, _STEP = ("observations", "infos"), ("observations", "rewards", "terminations", "truncations", "infos")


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
    for name, given in [("make", make), *([] if reference is None else [("reference", reference)])]:
        if not callable(given):
            raise TypeError(f"The checks build many vector envs, so {name} must be a function, not {given!r}.")
    checker = _Checker(make, reference, max_steps, skip, ignore_info)
    with checker.build() as envs:
        action_space = envs.single_action_space
        if not isinstance((envs.metadata or {}).get("autoreset_mode"), AutoresetMode):
            checker.fail("autoreset", "metadata['autoreset_mode'] must be a gymnasium.vector.AutoresetMode.")
    checker.check(action_space, examples)


def _built(make: Callable[[], VectorEnv]) -> closing[VectorEnv]:
    envs = make()
    if not isinstance(envs, VectorEnv):
        raise TypeError(f"Expected a gymnasium.vector.VectorEnv, but {envs!r} was built. See also check_wrapper.")
    return closing(envs)


def _mode(envs: VectorEnv) -> AutoresetMode:
    return AutoresetMode((envs.metadata or {}).get("autoreset_mode", AutoresetMode.NEXT_STEP))


def _ended(results: Results) -> np.ndarray:
    return np.logical_or(results["terminations"], results["truncations"])


class _Checker(Checker):
    names = ("space", "autoreset", "seed", "reuse", "reset", "isolation", "reference", "episodes")

    def __init__(self, make: Callable[[], VectorEnv], reference: Any, *options: Any) -> None:
        super().__init__(*options)
        self.build, self.reference = lambda: _built(make), reference

    def check_results(self, envs: VectorEnv, run: list[Results]) -> None:
        for call, results in enumerate(run):
            self.check_spaces(envs, results, call)
            if call:
                self.check_order(envs, run[call - 1], results, f"At call {call}")

    def check_more(self, envs: VectorEnv, plan: Plan, first: list[Results]) -> None:
        if self.wants("isolation") and envs.num_envs > 1:
            self.check_isolation(plan, first)
        if self.reference is not None:
            self.replay("reference", "It differs from the reference.", lambda: _built(self.reference), plan, first)

    def calls(self, envs: VectorEnv, plan: Plan, only: int | None = None) -> Iterator[Results]:
        """With `only`, every other env takes random actions in place of the plan's."""
        n, space = envs.num_envs, deepcopy(envs.single_action_space)
        space.seed(plan.seed)
        yield dict(zip(_RESET, envs.reset(seed=plan.seed), strict=True))
        episodes, steps_left = np.zeros(n, int), plan.cut
        for step in range(self.max_steps):
            planned = [plan.actions[(step + index) % len(plan.actions)] for index in range(n)]
            chosen = [action if only in (None, index) else space.sample() for index, action in enumerate(planned)]
            empty: Any = create_empty_array(space, n)
            actions = concatenate(space, deepcopy(chosen), empty)
            results = dict(zip(_STEP, envs.step(actions), strict=True), actions=actions)
            ended = _ended(results)
            yield results
            episodes += ended
            self.ended |= bool(ended.any())
            steps_left -= bool(episodes.min() >= 2)
            if steps_left == 0:
                break
            if ended.any() and _mode(envs) is AutoresetMode.DISABLED:
                yield dict(zip(_RESET, envs.reset(options={"reset_mask": ended}), strict=True))

    def check_spaces(self, envs: VectorEnv, results: Results, call: int) -> None:
        n, infos = envs.num_envs, results["infos"]
        self.contains("space", f"The batch at call {call}", results["observations"], envs.observation_space)
        for name, kinds in [("rewards", "fiu"), ("terminations", "b"), ("truncations", "b")]:
            if name in results and not (_is_column(results[name], n, kinds) and np.isfinite(results[name]).all()):
                wanted = "bools" if kinds == "b" else "finite numbers"
                self.fail("space", f"At call {call}, {name} is {brief(results[name])}, not an array of {n} {wanted}.")
        if not isinstance(infos, dict):
            self.fail("space", f"At call {call}, infos is {brief(infos)}, not a dict.")
            return
        self.check_masks(infos, n, f"At call {call}, infos")
        for index in np.flatnonzero(infos.get("_final_obs", ()) if "final_obs" in infos else ()):
            name = f"Env {index}'s final_obs at call {call}"
            self.contains("space", name, infos["final_obs"][index], envs.single_observation_space)

    def check_masks(self, infos: dict[str, Any], n: int, where: str) -> None:
        for key, values in infos.items():
            if f"_{key}" in infos and not _is_column(infos[f"_{key}"], n, "b"):
                self.fail("space", f"{where}['_{key}'] is {brief(infos[f'_{key}'])}, not a mask of {n} bools.")
            if isinstance(values, dict):
                self.check_masks(values, n, f"{where}[{key!r}]")

    def check_order(self, envs: VectorEnv, before: Results, now: Results, at: str) -> None:
        mode = _mode(envs)
        if "rewards" not in now:
            for index in np.flatnonzero(~_ended(before)).tolist():
                old, new = (row(envs.single_observation_space, one["observations"], index) for one in (before, now))
                if found := difference(old, new, where="its observation"):
                    self.fail("isolation", f"{at}, a reset of other envs changed env {index}: {found}.")
            return
        nobody = np.zeros(envs.num_envs, bool)
        expected = _ended(now) if mode is AutoresetMode.SAME_STEP else nobody
        for key in ("final_obs", "final_info"):
            found_for = now["infos"].get(f"_{key}", ~nobody) if key in now["infos"] else nobody
            if not np.array_equal(found_for, expected):
                message = f"{at}, the mask of {key} is {found_for}, but in {mode.name} mode it must be {expected}."
                self.fail("autoreset", message)
        if mode is AutoresetMode.NEXT_STEP and "rewards" in before:
            for index in np.flatnonzero(_ended(before) & (_ended(now) | (now["rewards"] != 0))).tolist():
                message = f"{at}, env {index} is being reset, so its reward must be 0 and its flags False."
                self.fail("autoreset", message)

    def check_isolation(self, plan: Plan, first: list[Results]) -> None:
        with self.build() as envs:
            index = plan.cut % envs.num_envs
            runs: list[Any] = [first, map(deepcopy, self.calls(envs, plan, only=index))]
            one, other = ([_share(envs, results, index) for results in run if "rewards" in results] for run in runs)
        steps = min(len(one), len(other))
        advice = f"Env {index}'s results change with the other envs' actions (only steps are counted as calls here)."
        self.compare("isolation", advice, one[:steps], other[:steps])


def _share(envs: VectorEnv, results: Results, index: int) -> dict[str, Any]:
    share = {name: results[name][index] for name in ("rewards", "terminations", "truncations")}
    share["observations"] = row(envs.single_observation_space, results["observations"], index)
    if "final_obs" in results["infos"] and _ended(results)[index]:
        share["final_obs"] = results["infos"]["final_obs"][index]
    return share


def _is_column(value: Any, n: int, kinds: str) -> bool:
    return isinstance(value, np.ndarray) and value.shape == (n,) and value.dtype.kind in kinds
