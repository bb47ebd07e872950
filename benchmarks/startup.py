"""What workers cost before the first step and after the last, beside Gymnasium's AsyncVectorEnv. Needs Linux and torch.

    python benchmarks/startup.py [ANOTHER_CHECKOUT] [--work light torch atari] [--rounds 1]

Each contender runs in a new interpreter that has already imported the env's module. Start-up is the build and the first
reset. Memory is the PSS of the whole process tree after 20 steps, the caller included. A restart is the step after one
worker was killed. Gymnasium has a process for each env, and no restarts.
"""

import argparse
import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import psutil

USERS_ENV = """
from gymnasium.envs.classic_control import CartPoleEnv
class Mine(CartPoleEnv):
    pass
"""
MODULES = {"light": USERS_ENV, "torch": f"import torch{USERS_ENV}", "atari": "import ale_py, cv2"}
SIZES = {"light": [(2, 2), (16, 16), (64, 64)], "torch": [(8, 8)], "atari": [(32, 16)]}  # Envs and workers.


def gymnasium_atari():
    import ale_py
    import gymnasium

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("BreakoutNoFrameskip-v4"))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def measure(work: str, n: int, workers: int, context: str | None) -> list[float | None]:
    """Start-up, memory, `close()` and a restart, for envkit or for Gymnasium with a multiprocessing `context`."""
    import gymnasium

    env = getattr(importlib.import_module(f"startup_{work}"), "Mine", None)
    if context:
        build = functools.partial(gymnasium.vector.AsyncVectorEnv, [env or gymnasium_atari] * n, context=context)
    else:
        import envkit

        build = functools.partial(envkit.make_vec, env or "Breakout", n, workers=workers, on_error="restart")
    start = time.perf_counter()
    envs = build()
    envs.reset(seed=0)
    ready, restart = time.perf_counter() - start, None
    for _ in range(20):
        envs.step([0] * n)
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    mebibytes = sum(process.memory_full_info().pss for process in tree) / 2**20
    if not context:
        warnings.filterwarnings("ignore", "Restarting")
        psutil.Process(envs.apply(lambda env: os.getpid(), 0)[0]).kill()
        start = time.perf_counter()
        assert envs.step([0] * n)[4]["restarted"][0]
        restart = time.perf_counter() - start
    start = time.perf_counter()
    envs.close()
    return [ready, mebibytes, time.perf_counter() - start, restart]


def in_new_interpreter(folder: str, checkout: Path, *case: object) -> list[float | None]:
    path = os.pathsep.join([folder, str(checkout), str(Path(__file__).parent)])
    command = [sys.executable, "-c", f"import json, startup; print(json.dumps(startup.measure{case!r}))"]
    done = subprocess.run(command, cwd=folder, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path, help="another checkout of envkit, to compare with")
    parser.add_argument("--work", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=1)
    args, here = parser.parse_args(), Path(__file__).resolve().parents[1]
    contenders = {"envkit": (here, None), "Gymnasium, fork": (here, "fork"), "Gymnasium, spawn": (here, "spawn")}
    if args.other:
        contenders["envkit, other checkout"] = args.other.resolve(), None
    print("| Env | n | Workers | Contender | Start-up, s | PSS, MiB | close(), s | Restart, s |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for work in args.work:
            Path(folder, f"startup_{work}.py").write_text(MODULES[work])
            for n, workers in SIZES[work]:
                # 64 new interpreters would take a quarter of the whole run, and show nothing that 16 do not.
                found = {name: [] for name in contenders if n < 64 or contenders[name][1] != "spawn"}
                for name in [*found] * args.rounds:
                    checkout, context = contenders[name]
                    found[name].append(in_new_interpreter(folder, checkout, work, n, workers, context))
                ours = [statistics.median(column) for column in zip(*found["envkit"], strict=True)]
                for name, rounds in found.items():
                    medians = [None if None in each else statistics.median(each) for each in zip(*rounds, strict=True)]
                    cells = [
                        "" if value is None else f"{value:.{digits}f}" + f" ({value / base:.1f}x)" * (name != "envkit")
                        for value, base, digits in zip(medians, ours, (2, 0, 3, 3), strict=True)
                    ]
                    processes = n if contenders[name][1] else workers
                    print(f"| {work} | {n} | {processes} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
