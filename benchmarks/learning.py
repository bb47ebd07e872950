"""Train each reference agent with its default settings, score it with `envkit eval`, and print the table.

    python benchmarks/learning.py --out runs/learning --curves docs/images/learning.png

Each finished (agent, task, seed) leaves a result file and is not run again, so the script can be stopped and
restarted. Row names (`--only ppo/CartPole-v1`) choose a part, and `--report` prints what is there without training.
CPU time is for one torch thread. It leaves out imports, and includes envkit's evaluations, logs and checkpoints.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import envkit
from envkit import cli


class Row(NamedTuple):
    agent: str
    task: str
    steps: int
    target: float | None = None  # None: set by the expert, or by a random policy.
    seeds: int = 5


EXPERT = Row("ppo", "CartPole-v1", 100_000, 475)
PEER = Row("sb3-ppo", "CartPole-v1", 100_000, 475)
TABLE = [
    EXPERT,
    PEER,
    Row("ppo", "Pendulum-v1", 200_000, -250),
    Row("ppoc", "CartPole-v1", 150_000, 450),
    Row("ppoc", "Pendulum-v1", 300_000, -300),
    Row("dqn", "CartPole-v1", 50_000, 475),
    *(Row(agent, "CartPole-v1", 300_000, 450) for agent in ("a2c", "acktr", "reinforce")),
    Row("bc", "CartPole-v1", 30_000),
    Row("gail", "CartPole-v1", 50_000),
    Row("vail", "CartPole-v1", 50_000),
    Row("ppo", "MinAtar/Breakout-v1", 200_000, seeds=1),
    # Other tasks, with the same defaults. The targets are those that Gymnasium registers, where it has one.
    Row("ppo", "Acrobot-v1", 100_000, -100, seeds=1),
    Row("ppo", "MountainCarContinuous-v0", 100_000, 90, seeds=1),
    Row("ppo", "MountainCar-v0", 200_000, -110, seeds=1),
    Row("a2c", "Acrobot-v1", 200_000, -100, seeds=1),
    Row("acktr", "Acrobot-v1", 200_000, -100, seeds=1),
    Row("acktr", "Pendulum-v1", 300_000, -250, seeds=1),
    Row("a2c", "Pendulum-v1", 300_000, -250, seeds=1),
    Row("reinforce", "Acrobot-v1", 300_000, -100, seeds=1),
    Row("dqn", "Acrobot-v1", 50_000, -100, seeds=1),
    Row("dqn", "MountainCar-v0", 100_000, -110),
]


def train_peer(task, steps, seed):
    """Stable-Baselines3's PPO, with RL Zoo's settings for CartPole-v1."""
    settings = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20, "ent_coef": 0.0}
    schedules = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    return PPO("MlpPolicy", make_vec_env(task, 8, seed), **settings, **schedules, seed=seed, device="cpu").learn(steps)


def folder(out, row, seed):
    return out / f"{row.agent}-{row.task.replace('/', '-')}" / f"seed{seed}"


def cpu_seconds():
    """The CPU time so far of this process and its ended children."""
    return sum(os.times()[:4])


def command(*words):
    """Run `envkit WORDS` in this process, and return what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if cli.main([str(word) for word in words]):
            raise SystemExit(f"Failed: envkit {words}")
    return printed.getvalue()


def score(run_dir, *flags):
    return json.loads(command("eval", run_dir, "--json", *flags))["mean"]


def play(policy, task, episodes):
    with envkit.make_vec(task, 10, seed=0, backend="dummy") as envs:
        return envkit.evaluate(policy or (lambda _: envs.action_space.sample()), envs, episodes, seed=0).mean


def measure(out, row, seed):
    run_dir, target, flags = folder(out, row, seed), row.target, []
    if (run_dir / "result.json").exists():
        return
    shutil.rmtree(run_dir, ignore_errors=True)  # An unfinished run starts again, so that its CPU time is whole.
    run_dir.mkdir(parents=True)
    if row.agent in ("bc", "gail", "vail"):
        measure(out, EXPERT, seed)
        flags = ["--demos", run_dir / "demos.npz"]
        # The demonstrations start from other states than the evaluation does.
        target = 0.9 * score(folder(out, EXPERT, seed), "--episodes", 10, "--seed", 100, "--save-episodes", flags[1])
    elif target is None:
        target = 5 * play(None, row.task, 1000)
    started = cpu_seconds()
    if row is PEER:
        model = train_peer(row.task, row.steps, seed)
        seconds = cpu_seconds() - started
        result = {"mean": play(lambda observations: model.predict(observations, deterministic=True)[0], row.task, 10)}
    else:
        command("train", row.agent, row.task, "--steps", row.steps, "--seed", seed, "--run-dir", run_dir, *flags)
        seconds = cpu_seconds() - started
        result = {"mean": score(run_dir), "latest": score(run_dir, "--checkpoint", "latest")}
    result.update(target=target, cpu_seconds=seconds)
    (run_dir / "result.json").write_text(json.dumps(result))
    print(row.agent, row.task, seed, result, file=sys.stderr)


def results(out, row):
    paths = [folder(out, row, seed) / "result.json" for seed in range(row.seeds)]
    return [json.loads(path.read_text()) if path.exists() else None for path in paths]


def print_table(out, rows):
    print(
        "| Agent | Task | Steps | Target | Score of each seed | Met | Latest checkpoint | CPU s |\n" + "|---" * 8 + "|"
    )
    for row in rows:
        seeds = results(out, row)
        done = [result for result in seeds if result]
        if not done:
            continue
        targets = " to ".join(f"{target:.3g}" for target in sorted({f(r["target"] for r in done) for f in (min, max)}))
        best, latest = (
            ", ".join(f"{r[key]:.4g}" if r and key in r else "-" for r in seeds) for key in ("mean", "latest")
        )
        met = f"{sum(r['mean'] >= r['target'] for r in done)} of {len(done)}"
        seconds = statistics.median(r["cpu_seconds"] for r in done)
        print(f"| {row.agent} | {row.task} | {row.steps:,} | {targets} | {best} | {met} | {latest} | {seconds:.0f} |")


def draw_curves(out, rows, path):
    from matplotlib.figure import Figure

    rows = [row for row in rows if row is not PEER and any(results(out, row))]
    figure = Figure(figsize=(12, 2.4 * -(-len(rows) // 4)), layout="constrained")
    for index, row in enumerate(rows):
        axes = figure.add_subplot(-(-len(rows) // 4), 4, index + 1)
        for seed, result in enumerate(results(out, row)):
            if result:
                metrics = map(json.loads, (folder(out, row, seed) / "metrics.jsonl").read_text().splitlines())
                points = np.array(
                    [(line["steps"] / 1000, line["eval_mean"]) for line in metrics if "eval_mean" in line]
                )
                axes.plot(*points.T, linewidth=1.2)
                axes.axhline(result["target"], color="grey", linestyle=":", linewidth=1)
        axes.set_title(f"{row.agent}, {row.task}", fontsize=10)
        axes.set_xlim(left=0)
    figure.supxlabel("thousands of steps")
    figure.supylabel("periodic evaluation, one line a seed")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = {f"{row.agent}/{row.task}": row for row in TABLE}
    parser.add_argument("--out", type=Path, default=Path("runs/learning"), help="where runs and results are kept")
    parser.add_argument("--only", nargs="+", choices=names, default=list(names), metavar="AGENT/TASK")
    parser.add_argument("--curves", type=Path, help="draw the learning curves to this file")
    parser.add_argument("--report", action="store_true", help="train nothing")
    args = parser.parse_args()
    rows = [names[name] for name in args.only]
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports much of torch. No row should pay for that.
    for seed in range(0 if args.report else 5):  # Seed by seed, so that rows compared in time run side by side.
        for row in rows:
            if seed < row.seeds:
                measure(args.out, row, seed)
    print_table(args.out, rows)
    if args.curves:
        draw_curves(args.out, rows, args.curves)


if __name__ == "__main__":
    main()
