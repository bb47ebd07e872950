"""`envkit run`: random play, with its speed and its scores."""

import argparse
import time
from array import array
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from tqdm import tqdm

from envkit.checks import whole_number
from envkit.cli.env_options import add_env_arguments, env_options
from envkit.logs import finished_episodes
from envkit.make import make_vec
from envkit.outcomes import Stepper
from envkit.video.camera import Camera
from envkit.video.file import check_video_path

Infos = Generator[dict[str, Any], None, None]  # Those of a reset, and then of one random step after another.
_STEPS_PER_ENV = 1000  # Enough for a random game of most Atari titles, and for MuJoCo's time limit.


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

    options = env_options(args, render=record)
    with make_vec(args.id, n, args.seed, args.log_dir, backend=args.backend, workers=args.workers, **options) as envs:
        envs.action_space.seed(args.seed)
        with closing(_filmed_play(envs, recorded, args.video) if record else _play(envs)) as infos:
            _report(args.id, infos, n, -(-steps // n))
    for name, path in (("Logs", args.log_dir), ("Video", args.video)):
        if path is not None:
            print(f"{name:<10}{path}")


def _play(envs: VectorEnv) -> Infos:
    yield envs.reset()[1]
    while True:
        yield envs.step(envs.action_space.sample())[4]


def _filmed_play(envs: VectorEnv, index: int, path: str) -> Infos:
    stepper, camera = Stepper(envs), Camera(envs, index)
    camera.start(path)
    try:
        outcome = stepper.reset()
        while True:
            if outcome.began[camera.row]:
                camera.shoot()
            yield outcome.infos
            camera.before_step()
            camera.after_step(outcome := stepper.step(envs.action_space.sample()))
    finally:
        camera.stop()


def _report(env_id: str, infos: Infos, n: int, rounds: int) -> None:
    next(infos)
    returns, length, steps, start = array("d"), 0, 0, time.perf_counter()
    try:
        with tqdm(total=rounds * n, unit=" steps", leave=False, disable=None) as bar:  # Only on a terminal.
            while steps < rounds * n:
                for episode in finished_episodes(next(infos)):
                    returns.append(episode.r)
                    length += episode.l
                steps += n
                bar.update(n)
    finally:  # After Ctrl-C too.
        if steps:
            seconds, r = time.perf_counter() - start, np.array(returns)
            print(f"Env       {env_id} x {n}, random actions")
            print(f"Speed     {steps / seconds:,.0f} steps/s ({steps:,} steps in {seconds:.2f} s)")
            if returns:
                print(f"Episodes  {len(r):,} finished, mean length {length / len(r):,.1f} steps")
                print(f"Score     mean {r.mean():.5g}, std {r.std():.4g}, min {r.min():g}, max {r.max():g}")
            else:
                print(f"Episodes  0 finished in {steps // n:,} steps for each env; raise --steps to see scores")
