"""Time `envkit.load_results` against Stable-Baselines3's on the same files, in turns.

Run: python benchmarks/load_logs.py [--rows 3000000] [--files 64] [--rounds 5]
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from stable_baselines3.common import monitor

import envkit

# How returns are spelled decides what parsing them costs.
CASES = {
    "whole scores": lambda rng, n: {"r": rng.integers(0, 500, n).astype(float)},
    "17-digit returns": lambda rng, n: {"r": rng.normal(0, 100, n)},
    "two extra columns": lambda rng, n: {
        "r": rng.normal(0, 100, n).round(6),
        "is_success": rng.random(n) < 0.5,
        "distance": rng.random(n).round(6),
    },
}


def write_logs(folder: Path, case: str, rows: int, files: int) -> None:
    rng = np.random.default_rng(0)
    for rank in range(files):
        n = rows // files
        own = CASES[case](rng, n)
        columns = {"r": own.pop("r"), "l": rng.integers(10, 1000, n), "t": rng.random(n).cumsum().round(6), **own}
        header = json.dumps({"t_start": 1.7e9 + rng.random(), "env_id": "Toy-v0"})
        lines = (",".join(map(str, row)) for row in zip(*(column.tolist() for column in columns.values()), strict=True))
        (folder / f"{rank}.monitor.csv").write_text("\n".join([f"#{header}", ",".join(columns), *lines, ""]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--files", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"{args.rows:,} rows in {args.files} files; CPU seconds, medians of {args.rounds} rounds")
    for case in CASES:
        seconds = {envkit.load_results: [], monitor.load_results: []}
        with tempfile.TemporaryDirectory() as folder:
            write_logs(Path(folder), case, args.rows, args.files)
            for number in range(args.rounds):
                totals = set()
                for load in list(seconds)[:: 1 if number % 2 else -1]:
                    start = time.process_time()
                    results = load(folder)
                    seconds[load].append(time.process_time() - start)
                    totals.add((len(results), int(results["l"].sum())))
                    del results
                assert len(totals) == 1, f"The loaders disagree: {totals}"
        ours, theirs = seconds.values()
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{case:<18} envkit {statistics.median(ours):.2f}  Stable-Baselines3 {statistics.median(theirs):.2f}  "
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
