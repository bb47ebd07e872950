"""`envkit eval`: score a trained agent, and perhaps record it."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import closing
from typing import Any, Literal

from envkit.agents import load_policy, make_envs
from envkit.agents.run_folder import RunFolder
from envkit.checks import whole_number
from envkit.cli.env_options import add_extension_arguments, import_modules
from envkit.cli.video import RecordVideo, check_video_path
from envkit.rollout import collect, evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", metavar="RUN_DIR", help="a folder that envkit train wrote")
    add("--episodes", type=int, default=10, metavar="N", help="whole episodes to play greedily (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="S", help="seeds the envs (default: %(default)s)")
    add("--checkpoint", choices=("best", "latest"), help="default: best, or latest before the first evaluation")
    add("--json", action="store_true", help="print mean, std, returns, lengths, capped and checkpoint as JSON")
    add("--video", metavar="F", help="record the first env to a .mp4 or .webm file; needs the video extra")
    add("--save-episodes", metavar="F", help="also save N episodes to a .npz file, for bc, gail and vail")
    add_extension_arguments(parser, argparse.SUPPRESS)
    parser.epilog = "The run's own imports and wrappers are used. --import adds to them, and --wrappers replaces them."


def run(args: argparse.Namespace) -> None:
    folder, episodes = RunFolder(args.run_dir), whole_number("--episodes", args.episodes)
    seed, cap = whole_number("--seed", args.seed, 0), folder.read()["settings"]["eval_max_steps"]
    checkpoint: Literal["best", "latest"] = args.checkpoint or ("best" if folder.best.exists() else "latest")
    if args.video:
        check_video_path(args.video)
    import_modules(getattr(args, "imports", ()))
    options: dict[str, Any] = {"wrappers": args.wrappers} if "wrappers" in args else {}
    render_mode = "rgb_array" if args.video else None
    with closing(make_envs(args.run_dir, min(episodes, 10), render_mode=render_mode, **options)) as envs:
        policy = load_policy(args.run_dir, envs, checkpoint)
        if checkpoint == "latest" and not args.checkpoint:
            print("This run has no best checkpoint yet, so the latest is used.", file=sys.stderr)
        if args.save_episodes:
            collect(policy, envs, episodes, seed, max_episode_steps=cap).save(args.save_episodes)
        with closing(RecordVideo(envs, args.video) if args.video else envs) as played:
            result = evaluate(policy, played, episodes, seed, max_episode_steps=cap)
    if args.json:
        arrays = {name: getattr(result, name).tolist() for name in ("returns", "lengths", "capped")}
        print(json.dumps({"mean": result.mean, "std": result.std, **arrays, "checkpoint": checkpoint}))
    else:
        print(f"{result} ({checkpoint} checkpoint)")
