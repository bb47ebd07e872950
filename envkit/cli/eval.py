"""`envkit eval`: score a trained agent, and perhaps record it."""

import argparse
import json
import sys
from typing import Any, Literal

from envkit.agents import load_policy, make_envs
from envkit.agents.run_folder import RunFolder
from envkit.checks import whole_number
from envkit.cli.env_options import add_extension_arguments
from envkit.rollout import collect, evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", metavar="RUN_DIR", help="a folder that envkit train wrote")
    add("--episodes", type=int, metavar="N", help="whole episodes to play greedily (default: 10)")
    starts = parser.add_mutually_exclusive_group().add_argument
    starts("--seed", type=int, default=0, metavar="S", help="fixes the episodes, as in evaluate (default: %(default)s)")
    starts("--seeds", type=int, nargs="+", metavar="S", help="play one episode from each of these seeds")
    add("--checkpoint", choices=("best", "latest"), help="default: best, or latest before the first evaluation")
    add("--json", action="store_true", help="print the means, and each episode's return, length, seed and video")
    add("--video", metavar="PATH", help="a folder for videos, or a .mp4 or .webm file for the first episode")
    add("--record", default="all", metavar="WHICH", help="episodes for the folder: all (default), failures or a count")
    add("--save-episodes", metavar="F", help="also save N episodes to a .npz file, for bc, gail and vail")
    add_extension_arguments(parser)
    parser.epilog = "The run's own imports and wrappers are used. --import adds to them, and --wrappers replaces them."


def run(args: argparse.Namespace) -> None:
    folder = RunFolder(args.run_dir)
    count = len(args.seeds or range(10)) if args.episodes is None else whole_number("--episodes", args.episodes)
    starts: dict[str, Any] = {"seeds": args.seeds} if args.seeds else {"seed": whole_number("--seed", args.seed, 0)}
    starts["max_episode_steps"] = folder.read()["settings"]["eval_max_steps"]
    checkpoint: Literal["best", "latest"] = args.checkpoint or ("best" if folder.best.exists() else "latest")
    options = {"seed": args.seed, "wrappers": args.wrappers, "render_mode": "rgb_array" if args.video else None}
    with make_envs(args.run_dir, min(count, 10), **options) as envs:
        policy = load_policy(args.run_dir, envs, checkpoint)
        if checkpoint == "latest" and not args.checkpoint:
            print("This run has no best checkpoint yet, so the latest is used.", file=sys.stderr)
        record = int(args.record) if args.record.isdecimal() else args.record
        result = evaluate(policy, envs, count, video=args.video, record=record, **starts)
        if args.save_episodes:
            collect(policy, envs, count, **starts).save(args.save_episodes)
    if args.json:
        means = {name: getattr(result, name) for name in ("mean", "std", "success_rate")}
        arrays = {name: getattr(result, name).tolist() for name in ("returns", "lengths", "capped")}
        lists = {"seeds": result.seeds, "videos": [path and str(path) for path in result.videos]}
        print(json.dumps({**means, **arrays, **lists, "checkpoint": checkpoint}))
    else:
        print(f"{result} ({checkpoint} checkpoint)")
