"""Time `envkit report` on 3 methods, 57 games and 5 seeds with 8 logs each, and then on ten times the rows.

Run: python benchmarks/report.py [--rows 1000 10000] [--games 57] [--picture]

The larger tree takes about 1.5 GB of disk. Peak memory comes from wait4, so this needs Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from envkit.atari import ATARI_57

METHODS, SEEDS, LOGS = ("a2c", "dqn", "ppo"), 5, 8


def write_tree(root: Path, games: tuple[str, ...], rows: int) -> None:
    rng = np.random.default_rng(0)
    # Spelling out every row would take longer than the report, so each log takes one of these bodies.
    bodies = []
    for _ in range(64):
        columns = rng.integers(0, 5000, rows).astype(float), rng.integers(100, 3000, rows), rng.random(rows).cumsum()
        bodies.append("".join(f"{r},{steps},{t:.6f}\n" for r, steps, t in zip(*columns, strict=True)))
    for method in METHODS:
        for game in games:
            env_id = f"ALE/{game.title().replace('_', '')}-v5"
            for seed in range(SEEDS):
                (folder := root / method / game / str(seed)).mkdir(parents=True)
                for rank in range(LOGS):
                    header = json.dumps({"t_start": 1.7e9 + rng.random(), "env_id": env_id})
                    (folder / f"{rank}.monitor.csv").write_text(f"#{header}\nr,l,t\n{bodies[rng.integers(64)]}")


def measure(root: Path, games: int, picture: bool) -> tuple[float, float, float]:
    """Return the whole command's seconds, its CPU seconds and its peak memory in MB."""
    command = [sys.executable, "-m", "envkit", "report", str(root), "-o", str(root / "report.json")]
    start = time.perf_counter()
    process = subprocess.Popen(command + ["-o", str(root / "report.png")] * picture, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    assert status == 0, "The report failed."
    methods = json.loads((root / "report.json").read_text())["methods"].values()
    assert sum(len(task["runs"]) for m in methods for task in m["tasks"].values()) == len(METHODS) * games * SEEDS
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000], help="in each log")
    parser.add_argument("--games", type=int, default=57)
    parser.add_argument("--picture", action="store_true", help="draw the figure too")
    args = parser.parse_args()
    games = ATARI_57[: args.games]
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_tree(Path(folder), games, rows)
            seconds, cpu, peak = measure(Path(folder), len(games), args.picture)
        logs = len(METHODS) * len(games) * SEEDS * LOGS
        print(f"{logs:,} logs of {rows:,} rows: {seconds:.1f} s, {cpu:.1f} CPU s, peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
