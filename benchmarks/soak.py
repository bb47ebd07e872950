"""Step for ten minutes while killing our own workers at random, then check for leaks and audit the logs.

    python benchmarks/soak.py [--id CartPole-v1] [--minutes 10] [--start-method spawn]

Every episode that the caller saw finish must be in the log exactly once. The log may hold a few more: an episode
that ended in the very step in which its worker was killed is whole and logged, but its result never arrived. The
audit allows one such row for each restart of that env, at that place in the sequence.
"""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil

import envkit

N = 8


def kill_at_random(stop: threading.Event, kills: list[int], template: set[int]) -> None:
    chance = random.Random(0)
    while not stop.wait(chance.uniform(1, 5)):
        workers = [each for each in psutil.Process().children(recursive=True) if each.pid not in template]
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            victim = chance.choice(workers)
            victim.kill()
            kills.append(victim.pid)


def usage() -> tuple[float, int, int]:
    """The caller's own memory in MiB, its descriptors, and its children."""
    me = psutil.Process()
    if psutil.WINDOWS:  # Wine cannot tell which pages are the process's own.
        return me.memory_info().rss / 2**20, me.num_handles(), len(me.children(recursive=True))
    return me.memory_full_info().uss / 2**20, me.num_fds(), len(me.children(recursive=True))


def audit(events: np.ndarray, log: Path) -> int:
    """Match one env's events, `(r, l)` for an episode and `(nan, steps so far)` for a restart, to its log's rows."""
    rows = list(envkit.load_results(log)[["r", "l"]].itertuples(index=False, name=None))
    # The log positions that can explain the events so far.
    places = {0}
    for score, length in events:
        if np.isnan(score):
            places |= {place + 1 for place in places if place < len(rows) and rows[place][1] == length + 1}
        else:
            places = {place + 1 for place in places if place < len(rows) and np.allclose(rows[place], (score, length))}
    if len(rows) not in places:
        raise SystemExit(f"{log.name} does not hold each finished episode once.")
    return len(rows) - int(np.isfinite(events[:, 0]).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--id", default="CartPole-v1")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--start-method")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Restarting")
    stop, kills, samples, steps, lengths = threading.Event(), [], [], 0, np.zeros(N)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = {"workers": 2, "on_error": "restart", "timeout": 30, "atari": "gymnasium"}
        options["start_method"] = args.start_method
        # Events go to disk, so that this script's own memory stays flat.
        with envkit.make_vec(args.id, N, 0, folder, **options) as envs, (folder / "events").open("wb") as events:
            envs.reset()
            template = {each.pid for each in psutil.Process().children() if each.children()}
            threading.Thread(target=kill_at_random, args=(stop, kills, template), daemon=True).start()
            start = time.monotonic()
            while (elapsed := time.monotonic() - start) < args.minutes * 60:
                *_, terminated, truncated, infos = envs.step(envs.action_space.sample())
                steps += N
                for episode in envkit.finished_episodes(infos):
                    events.write(np.array(episode, float))
                for index in np.flatnonzero(infos.get("restarted", [])):
                    events.write(np.array([index, np.nan, lengths[index]]))
                lengths = (lengths + 1) * ~(terminated | truncated)
                if elapsed > len(samples) * args.minutes * 0.6:
                    samples.append(usage())
            stop.set()
        seen = np.fromfile(folder / "events").reshape(-1, 3)
        unseen = sum(audit(seen[seen[:, 0] == rank, 1:], folder / f"{rank}.monitor.csv") for rank in range(N))
    early, late = (tuple(map(statistics.median, zip(*part, strict=True))) for part in (samples[10:30], samples[-20:]))
    print(f"{steps:,} steps, {len(kills)} kills, {np.isfinite(seen[:, 1]).sum():,} episodes, each logged once.")
    print(f"{unseen} more were logged in a step whose worker was then killed.")
    for label, before, after in zip(("MiB", "descriptors", "processes"), early, late, strict=True):
        print(f"{label}: {before:.1f} early, {after:.1f} late")
    if late[0] > early[0] + 2 or late[1:] > early[1:] or psutil.Process(os.getpid()).children():
        raise SystemExit("Something leaks.")


if __name__ == "__main__":
    main()
