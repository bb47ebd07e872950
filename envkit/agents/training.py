"""Starting and resuming a run."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import torch

from envkit.agents import checkpoints
from envkit.agents.algorithms import ALGORITHMS
from envkit.agents.collector import Collector
from envkit.agents.loop import Loop
from envkit.agents.networks import is_image
from envkit.agents.run_folder import RunFolder, provenance
from envkit.agents.settings import Settings
from envkit.agents.trained import build_envs
from envkit.checks import one_of, whole_number
from envkit.vec import VecNormalize


def train(
    algorithm: str,
    env_id: str,
    run_dir: str | os.PathLike[str],
    steps: int | None = None,
    *,
    resume: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train until the first update that reaches `steps`, and return the run's `steps`, `best_mean` and `best_steps`.

    Ctrl-C or SIGTERM finishes the update, saves a checkpoint and raises `KeyboardInterrupt`. A start that fails
    leaves the folder unused.

    Args:
        steps: Agent steps over all envs, since the start of the run. A resumed run remembers it.
        resume: Go on from the latest checkpoint, with the stored settings. It holds a pickle, so it must be trusted.
        progress: Show a progress bar. By default, only on a terminal.
        settings: Changes to the algorithm's defaults.
    """
    agent_type = ALGORITHMS[one_of("algorithm", algorithm, ALGORITHMS)]
    if not isinstance(env_id, str):
        raise TypeError(
            f"env_id is stored in the run folder, so it must be a string, not {env_id!r}. Register the env."
        )
    folder = RunFolder(run_dir)
    description = folder.read() if resume else {"algorithm": algorithm, "env_id": env_id, **provenance()}
    if resume:
        _check_same_run(description, {"algorithm": algorithm, "env_id": env_id, **settings})
        settings = {**description["settings"], **settings}
    if steps is None and not resume:
        raise ValueError("A new run needs a length: give --steps N.")
    steps = whole_number("steps", description["steps"] if steps is None else steps)
    chosen = agent_type.SETTINGS.create(settings)
    _check_device(chosen.device)

    with ExitStack() as stack:
        eval_envs = stack.enter_context(closing(build_envs(env_id, asdict(chosen), min(chosen.eval_episodes, 10))))
        chosen = agent_type.SETTINGS.create(settings, is_image(eval_envs.single_observation_space.shape))
        stack.enter_context(folder.locked())
        if not resume and folder.files():
            raise FileExistsError(f"{folder.path} already holds a run. Add --resume, or choose another --run-dir.")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(chosen.threads)
        restoring = folder.latest.exists()
        if resume:
            folder.rewind(checkpoints.read_header(folder.latest)["log_sizes"] if restoring else {})
        folder.write({**description, "steps": steps, "settings": asdict(chosen)})
        try:
            options = {"seed": chosen.seed, "log_dir": folder.path, "backend": chosen.backend}
            envs = stack.enter_context(closing(build_envs(env_id, asdict(chosen), chosen.n_envs, **options)))
            if chosen.normalize:
                envs = (
                    checkpoints.read_normalizer(folder.latest, envs)
                    if restoring
                    else VecNormalize(envs, gamma=chosen.gamma)
                )
                envs.training = True
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(chosen.seed)
                loop = Loop(agent_type(Collector(envs), chosen), eval_envs, folder)
        except BaseException:
            for path in [] if resume else folder.files():
                path.unlink()
            raise
        if restoring:
            loop.restore()
        return loop.run(steps, progress)


def _check_same_run(description: dict[str, Any], given: dict[str, Any]) -> None:
    stored = {**description["settings"], "algorithm": description["algorithm"], "env_id": description["env_id"]}
    for name, value in given.items():
        same = os.path.abspath(value) if name == "demos" else value
        if name not in Settings.FREE_ON_RESUME and stored.get(name, same) != same:
            raise ValueError(f"This run has {name}={stored[name]!r}, so it cannot be resumed with {name}={value!r}.")


def _check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"torch cannot use device={device!r}: {error}") from None
