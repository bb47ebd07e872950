"""Loops written in the manner of CleanRL."""

from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.adapters._source import Source
from envkit.logs.episodes import set_aside
from envkit.spaces import copied
from envkit.vec.wrappers.base import Infos, VecWrapper

_KEYS = ("final_observation", "final_obs", "final_info")


class CleanRLEnvs(VecWrapper):
    """A same-step vector env with the `final_info` and `final_observation` of Gymnasium 0.29."""

    envkit_ignores = ("_source",)

    def __init__(self, envs: VectorEnv) -> None:
        self._source = Source(envs, "to_cleanrl")
        super().__init__(envs)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        return AutoresetMode.SAME_STEP

    def _after_either(self, *result: Any) -> Any:
        source, infos = self._source, result[-1]
        if len(result) == 2:
            return copied(self.single_observation_space, result[0]), self._with_keys_free(infos)
        outcome = source.read(result)
        source.reset_ended(outcome)
        batch = self._with_keys_free(outcome.infos)
        if outcome.ended_rows:
            # As in same-step mode, what the step said of failures and finished games stands beside the reset's infos.
            kept = ["restarted", "_restarted"] if outcome.failed.any() else []
            kept += ["episode", "_episode"] if any(each.monitored for each in source.scoring) else []
            batch.update({key: infos[key] for key in kept if key in infos})
            rows, _ = source.infos_by_row(outcome)
            batch["final_info"] = [info if over else None for info, over in zip(rows, outcome.ended, strict=True)]
            batch["final_observation"] = [outcome.last_observations.get(i) for i in range(self.num_envs)]
            batch["final_obs"] = batch["final_observation"]
            batch.update({f"_{key}": outcome.ended.copy() for key in _KEYS})
        return outcome.observations, outcome.rewards, outcome.terminated, outcome.truncated, batch

    def _with_keys_free(self, infos: Infos) -> Infos:
        same_step = self._source.mode is AutoresetMode.SAME_STEP
        for key in _KEYS[:1] if same_step else _KEYS:  # In same-step mode, the others are not the env's.
            infos = set_aside(set_aside(infos, key, batched=True), f"_{key}", batched=True)
        return infos
