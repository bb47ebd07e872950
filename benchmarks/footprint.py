"""Start-up time and memory on Breakout, beside the peers. Needs Linux and the test extra.

Each contender runs in a new interpreter, in turns. Start-up is from the launch to the end of the first reset, imports
included. Memory is the PSS of the whole process tree after 300 steps.
"""

import os
import statistics
import subprocess
import sys
import time

import psutil

BUILDS = {
    "envkit": "import envkit; envs = envkit.make_vec('Breakout', n, seed=0)",
    "envkit, subproc": "import envkit; envs = envkit.make_vec('Breakout', n, seed=0, backend='subproc')",
    "ALE": "from ale_py.vector_env import AtariVectorEnv; envs = AtariVectorEnv('breakout', n)",
    "EnvPool": "import envpool; envs = envpool.make_gymnasium('Breakout-v5', num_envs=n)",
    "Gymnasium Async": "from envkit.bench.contenders import *; envs = gymnasium_envs('Breakout', n, True)",
    "SB3 Subproc": "from envkit.bench.contenders import *; envs = sb3_envs('Breakout', n)",
}
REST = """
envs.reset(); print(flush=True)
import numpy
for actions in numpy.random.default_rng(0).integers(4, size=(300, n)): envs.step(actions)
print(flush=True); input(); envs.close()
"""


def measure(build: str, n: int) -> tuple[float, float]:
    start = time.perf_counter()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", f"n = {n}; {build}{REST}"], text=True, **pipes) as child:
        if child.stdout.readline() != "\n":
            raise RuntimeError(f"This did not start: {build}")
        seconds = time.perf_counter() - start
        child.stdout.readline()
        tree = [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]
        mebibytes = sum(process.memory_full_info().pss for process in tree) / 2**20
        child.communicate(os.linesep)
    return seconds, mebibytes


if __name__ == "__main__":
    # With a process for each env, 32 would take minutes and gigabytes.
    cases = [(name, n) for name in BUILDS for n in (8, 32) if n == 8 or not name.startswith(("SB3", "Gymnasium"))]
    rounds = [{case: measure(BUILDS[case[0]], case[1]) for case in cases} for _ in range(3)]
    print("| Contender | n | Start-up, s | PSS, MiB |\n|---|---|---|---|")
    for case in cases:
        seconds, mebibytes = (statistics.median(found[case][part] for found in rounds) for part in (0, 1))
        print(f"| {case[0]} | {case[1]} | {seconds:.1f} | {mebibytes:.0f} |")
