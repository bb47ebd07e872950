"""The training loop: learn, evaluate, log, save, and stop when asked."""

import math
import signal
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from threading import current_thread, main_thread
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from tqdm import tqdm

from envkit.agents.agent import Agent
from envkit.agents.checkpoints import Checkpoint, save
from envkit.agents.run_folder import RunFolder
from envkit.agents.trained import greedy
from envkit.agents.wrapper_statistics import read_statistics, write_statistics
from envkit.errors import SnapshotError
from envkit.rollout import evaluate
from envkit.snapshots import restore, snapshot


class _EvaluationStopped(Exception):
    """An evaluation can outlast a scheduler's grace period, so a stop leaves it to the resumed run."""


class Loop:
    def __init__(self, agent: Agent, eval_envs: VectorEnv, folder: RunFolder) -> None:
        self.agent, self.collector, self.eval_envs, self.folder = agent, agent.collector, eval_envs, folder
        self.seconds = {"sampling_seconds": 0.0, "learning_seconds": 0.0, "evaluation_seconds": 0.0}
        best = Checkpoint(folder.best) if folder.best.exists() else None
        # One that was saved without the statistics that its policy needs was also scored without them.
        self.best = best.header if best and (best.statistics or not read_statistics(eval_envs)) else {}
        self.saved_at = time.monotonic()
        self.stop_requested = False
        # An update that is not evaluated and logged yet: the step at which it began, and its losses.
        self.unreported: tuple[int, dict[str, float]] | None = None

    def run(self, steps: int, progress: bool | None) -> dict[str, Any]:
        agent, hidden = self.agent, None if progress is None else not progress
        with ExitStack() as stack, tqdm(total=steps, initial=agent.steps, unit="step", disable=hidden) as bar:
            for number in (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ():
                stack.callback(signal.signal, number, signal.signal(number, self.request_stop) or signal.SIG_DFL)
            while agent.steps < steps or self.unreported:
                before, row = self.unreported = self.unreported or (agent.steps, self.advance())
                finished = agent.steps >= steps
                evaluating = finished or agent.due(agent.eval_every, before)
                with suppress(_EvaluationStopped):
                    if evaluating:
                        row.update(self.evaluate())
                        bar.set_postfix(eval=row["eval_mean"], best=self.best["eval_mean"], refresh=False)
                    if evaluating or agent.due(agent.log_every, before):
                        self.log(row)
                    self.unreported = None
                bar.update(min(agent.steps, steps) - bar.n)
                if evaluating or self.stop_requested or time.monotonic() - self.saved_at >= agent.checkpoint_seconds:
                    self.save()
                    if self.stop_requested and (self.unreported or not finished):
                        bar.write(f"Saved step {agent.steps}. Add --resume to go on.", file=sys.stderr)
                        raise KeyboardInterrupt
        best = {"best_mean": self.best.get("eval_mean"), "best_steps": self.best.get("steps")}
        return {"steps": agent.steps, **best, **agent.summary()}

    def request_stop(self, number: int, frame: object) -> None:
        """Take Ctrl-C and SIGTERM as a request to stop between updates. A second Ctrl-C stops at once.

        A second SIGTERM does not: a launcher that forwards the signal, inside a job that gets it too, sends two.
        """
        if self.stop_requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.stop_requested = True

    def advance(self) -> dict[str, float]:
        started, self.collector.seconds = time.perf_counter(), 0.0
        losses = self.agent.advance()
        self.seconds["sampling_seconds"] += self.collector.seconds
        self.seconds["learning_seconds"] += time.perf_counter() - started - self.collector.seconds
        if not all(map(math.isfinite, losses.values())):
            raise ValueError(
                f"Training diverged at step {self.agent.steps} ({losses}). The checkpoints are from before that. "
                "Lower the learning rate, and check that the env's observations and rewards are finite."
            )
        return losses

    def evaluate(self) -> dict[str, float]:
        started, agent = time.perf_counter(), self.agent
        act = greedy(agent.network, self.collector.codec, self.collector.envs if agent.normalize else None)

        def policy(observations: np.ndarray, episode_start: np.ndarray) -> np.ndarray:
            if self.stop_requested:
                raise _EvaluationStopped
            return act(observations, episode_start)

        write_statistics(self.eval_envs, read_statistics(self.collector.envs))
        # The same starts every time, so that scores compare, but not the small seeds that `envkit eval` is given.
        seed, cap = 1_000_000 + 1000 * agent.seed, agent.eval_max_steps
        result = evaluate(policy, self.eval_envs, agent.eval_episodes, seed, max_episode_steps=cap, progress=False)
        scores = {"eval_mean": result.mean, "eval_std": result.std}
        if result.mean >= self.best.get("eval_mean", -math.inf):  # Of equals, the one that trained longer.
            self.best = {"steps": agent.steps, **scores}
            save(self.folder.best, self.best, agent)
        self.seconds["evaluation_seconds"] += time.perf_counter() - started
        return scores

    def log(self, row: dict[str, float]) -> None:
        scores, self.collector.scores = self.collector.scores, []
        episodes = {"episodes": len(scores), "return_mean": float(np.mean(scores)) if scores else None}
        seconds = {name: round(value, 3) for name, value in self.seconds.items()}
        self.folder.log({"steps": self.agent.steps, **episodes, **row, **seconds})

    def save(self) -> None:
        state: dict[str, Any] = {"seconds": self.seconds, "unreported": self.unreported}
        state.update(scores=self.collector.scores, observations=self.collector.observations)
        try:
            state["envs"] = snapshot(self.collector.envs)
        except SnapshotError as error:
            state["no_snapshot"] = str(error)
        header = {"steps": self.agent.steps, "log_positions": self.collector.envs.call("log_position")}
        save(self.folder.latest, header, self.agent, state)
        self.folder.note_checkpoint()
        self.saved_at = time.monotonic()

    def restore(self, state: dict[str, Any]) -> None:
        for name, part in self.agent.parts().items():
            part.load_state_dict(state["parts"][name])
        vars(self.agent).update(state["kept"])
        collector = self.collector
        self.seconds, collector.scores, self.unreported = state["seconds"], state["scores"], state.get("unreported")
        try:
            if "no_snapshot" in state:
                raise SnapshotError(state["no_snapshot"])
            restore(collector.envs, state["envs"])
            collector.observations = state["observations"]
        except SnapshotError as error:
            reason = str(error).partition("\n")[0]
            warnings.warn(f"This resume is not bit-exact: every env starts a new episode. {reason}", stacklevel=3)
            collector.observations, _ = collector.envs.reset(seed=int(self.agent.rng.integers(2**31)))
