"""Starting and resuming a run."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from envkit.agents.algorithms import ALGORITHMS
from envkit.agents.checkpoints import Checkpoint
from envkit.agents.collector import Collector
from envkit.agents.loop import Loop
from envkit.agents.networks import is_image
from envkit.agents.run_folder import RunFolder, provenance
from envkit.agents.trained import build_envs
from envkit.checks import one_of, switch, whole_number
from envkit.vec import VecNormalize

_FREE_ON_RESUME = ("backend", "device", "threads", "checkpoint_seconds")  # They change where and how fast a run goes.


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
    """Train a reference agent, as `envkit train` does. A start that fails leaves the folder unused.

    Args:
        algorithm: "reinforce", "a2c", "acktr", "ppo", "ppoc", "dqn", "bc", "gail" or "vail".
        env_id: A Gymnasium id, "module:Id-v0" or an Atari game.
        run_dir: The folder for settings, logs and checkpoints.
        steps: Agent steps over all envs, since the start of the run. Training ends with the first update that
            reaches it. A resumed run remembers it.
        resume: Go on from the latest checkpoint, with the stored settings. It holds a pickle, so it must be trusted.
        progress: Show a progress bar. By default, only on a terminal.
        **settings: The flags in `envkit train ALGO --help`, with underscores. `--import` is `imports`, a list.

    Returns:
        A dict of `steps`, and of `best_mean` and `best_steps` for the highest evaluation. `ppoc` adds `option_usage`,
        each option's share of all training steps.

    Raises:
        KeyboardInterrupt: After Ctrl-C or SIGTERM, once the update in progress is finished and saved.
    """
    agent_type = ALGORITHMS[one_of("algorithm", algorithm, ALGORITHMS)]
    if not isinstance(env_id, str):
        raise TypeError(f"env_id is stored with the run, so it must be a string, not {env_id!r}. Register the env.")
    folder = RunFolder(run_dir)
    if resume := switch("resume", resume):
        description = folder.read()
        _check_unchanged(description, {"algorithm": algorithm, "env_id": env_id})
        settings = description["settings"] | settings
        _check_unchanged(agent_type.choose(description["settings"]), agent_type.choose(settings))
    elif steps is None:
        raise ValueError("A new run needs a length: give --steps N.")
    else:
        description = {"algorithm": algorithm, "env_id": env_id, **provenance()}
    steps = whole_number("steps", description["steps"] if steps is None else steps)
    chosen = agent_type.choose(settings)
    try:
        torch.zeros(1, device=chosen["device"]).cpu()
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"torch cannot use device={chosen['device']!r}: {error}") from None

    with ExitStack() as stack:
        build = partial(build_envs, env_id, chosen, seed=chosen["seed"])
        eval_envs = stack.enter_context(build(min(chosen["eval_episodes"], 10)))
        chosen = agent_type.choose(settings, is_image(eval_envs.single_observation_space.shape))
        stack.enter_context(folder.locked())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(chosen["threads"])
        saved = Checkpoint(folder.latest) if resume and folder.has_checkpoint() else None
        header, state = (saved.header, saved.state()) if saved else ({"steps": 0}, {})
        if resume:
            folder.rewind(header["steps"] - bool(state.get("unreported")))
        else:
            folder.check_unused()
        folder.write({**description, "checkpointed": bool(saved), "steps": steps, "settings": chosen})
        try:
            envs = stack.enter_context(build(chosen["n_envs"], log_dir=folder.path, backend=chosen["backend"]))
            if chosen["normalize"]:
                envs = saved.normalize(envs) if saved else VecNormalize(envs, gamma=chosen["gamma"])
                envs.training = True
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(chosen["seed"])
                loop = Loop(agent_type(Collector(envs), chosen), eval_envs, folder)
        except BaseException:
            for path in [] if resume else folder.files():
                path.unlink()
            raise
        if saved:
            loop.restore(state)
        if resume:  # Do for envs without snapshots what `restore` does. Early checkpoints know only the logs' sizes.
            sizes = [header.get("log_sizes", {}).get(f"{rank}.monitor.csv", 0) for rank in range(envs.num_envs)]
            for rank, position in enumerate(header.get("log_positions", sizes)):
                envs.call("rewind_log", position, indices=[rank])
        return loop.run(steps, progress)


def _check_unchanged(stored: dict[str, Any], given: dict[str, Any]) -> None:
    for name, value in given.items():
        if stored[name] != value and name not in _FREE_ON_RESUME:
            raise ValueError(f"This run has {name}={stored[name]!r}, so it cannot be resumed with {name}={value!r}.")
