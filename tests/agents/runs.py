"""Short runs, and ways to break and compare them."""

import json
from pathlib import Path

import torch

import envkit
from envkit.agents.algorithms import ALGORITHMS
from envkit.agents.checkpoints import Checkpoint

QUICK = {"n_envs": 2, "backend": "dummy", "log_every": 100, "eval_every": 400, "eval_episodes": 1, "eval_max_steps": 30}
PPO = {**QUICK, "epochs": 2}
SAMPLE = Path(__file__).parents[1] / "samples" / "run-v1"


def rows(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def assert_same_run(first, second):
    for name in ("latest.ckpt", "best.ckpt"):
        torch.testing.assert_close(*(Checkpoint(run / name).weights for run in (first, second)), rtol=0, atol=0)
    timeless = [[{k: v for k, v in row.items() if "seconds" not in k} for row in rows(run)] for run in (first, second)]
    assert timeless[0] == timeless[1]
    logs = [
        [envkit.load_results(log)[["r", "l"]].values.tolist() for log in sorted(run.glob("*.monitor.csv"))]
        for run in (first, second)
    ]
    assert logs[0] == logs[1]


def after_update(monkeypatch, algorithm, steps, action):
    """Call `action` once, as soon as the agent has made `steps` steps."""
    advance = ALGORITHMS[algorithm].advance

    def advance_and_act(agent):
        losses = advance(agent)
        if agent.steps >= steps:
            monkeypatch.undo()
            action()
        return losses

    monkeypatch.setattr(ALGORITHMS[algorithm], "advance", advance_and_act)


def crash():
    raise MemoryError


def contents(run_dir):
    return {path.name: path.read_bytes() for path in run_dir.iterdir() if path.name != ".lock"}
