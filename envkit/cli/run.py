"""`envkit run`: random play, with its speed and its scores."""

from __future__ import annotations

import argparse
import time
from array import array
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np
from gymnasium.vector import VectorEnv
from tqdm import tqdm

from envkit.checks import whole_number
from envkit.cli.env_options import add_env_arguments, env_options
from envkit.cli.video import RecordVideo
from envkit.logs import finished_episodes
from envkit.make import make_vec
from envkit.video.file import check_video_path

_STEPS_PER_ENV = 1000  # Enough for a random game of most Atari titles, and for MuJoCo's time limit.


@dataclass
class _Tally:
    steps: int = 0
    seconds: float = 0.0
    episode_steps: int = 0
    returns: array[float] = field(default_factory=lambda: array("d"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_env_arguments(parser)
    add = parser.add_argument
    add("-n", type=int, default=8, help="envs (default: %(default)s)")
    add("--steps", type=int, metavar="N", help=f"agent steps over all envs (default: {_STEPS_PER_ENV} for each env)")
    add("--seed", type=int, metavar="S", help="seeds the envs and the actions")
    add("--log-dir", metavar="D", help="write Monitor logs to this folder")
    add("--video", metavar="F", help="record one env to this .mp4 or .webm file")
    add("--video-env", type=int, metavar="I", help="the env to record (default: 0)")
    add("--backend", default="auto", help="auto (default), dummy, subproc, thread or ray")
    add("--workers", type=int, metavar="N", help="processes (default: one for each usable CPU)")


def run(args: argparse.Namespace) -> None:
    n = whole_number("-n", args.n)
    steps = _STEPS_PER_ENV * n if args.steps is None else whole_number("--steps", args.steps)
    recorded = whole_number("--video-env", args.video_env or 0, 0, n - 1)
    record = args.video is not None
    if record:
        check_video_path(args.video)
    elif args.video_env is not None:
        raise ValueError("--video-env chooses the env that --video records. Add --video FILE.")

    tally = _Tally()
    with ExitStack() as stack:
        options = env_options(args, render=record)
        envs = make_vec(args.id, n, args.seed, args.log_dir, backend=args.backend, workers=args.workers, **options)
        stack.enter_context(closing(envs))
        if record:
            envs = stack.enter_context(RecordVideo(envs, args.video, recorded))
        envs.action_space.seed(args.seed)
        try:
            _play(envs, -(-steps // n), tally)
        except KeyboardInterrupt:
            if tally.steps:
                _report(args.id, n, tally)
            raise
    _report(args.id, n, tally)
    for name, path in (("Logs", args.log_dir), ("Video", args.video)):
        if path is not None:
            print(f"{name:<10}{path}")


def _play(envs: VectorEnv, rounds: int, tally: _Tally) -> None:
    envs.reset()
    # disable=None hides the bar unless stderr is a terminal.
    with tqdm(total=rounds * envs.num_envs, unit=" steps", leave=False, disable=None) as bar:
        start = time.perf_counter()
        for _ in range(rounds):
            for episode in finished_episodes(envs.step(envs.action_space.sample())[4]):
                tally.returns.append(episode.r)
                tally.episode_steps += episode.l
            tally.seconds = time.perf_counter() - start
            tally.steps += envs.num_envs
            bar.update(envs.num_envs)


def _report(env_id: str, n: int, tally: _Tally) -> None:
    print(f"{'Env':<10}{env_id} x {n}, random actions")
    print(f"{'Speed':<10}{tally.steps / tally.seconds:,.0f} steps/s ({tally.steps:,} steps in {tally.seconds:.2f} s)")
    if not tally.returns:
        print(f"{'Episodes':<10}0 finished in {tally.steps // n:,} steps for each env; raise --steps to see scores")
        return
    returns = np.array(tally.returns)
    print(f"{'Episodes':<10}{len(returns):,} finished, mean length {tally.episode_steps / len(returns):,.1f} steps")
    print(
        f"{'Score':<10}mean {returns.mean():.5g}, std {returns.std():.4g}, min {returns.min():g}, max {returns.max():g}"
    )
