"""Checkpoint files.

One is a zip archive. `header.json`, `network.pt`, `normalize.npz` and each `wrapper<i>.npz` make a policy and hold no
pickled code. `learner.pt` and the pickle `state.pkl` are there only to resume from, and run code only then.
"""

import io
import json
import pickle
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from envkit.agents.agent import Agent
from envkit.agents.run_folder import VERSION, check_version
from envkit.agents.wrapper_statistics import read_statistics
from envkit.snapshots.migration import Unpickler
from envkit.system.files import atomic_write
from envkit.vec import VecNormalize


def save(path: Path, header: dict[str, Any], agent: Agent, state: dict[str, Any] | None = None) -> None:
    """Write the agent's policy and, if `state` is given, that and all else the agent needs to go on learning."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("header.json", json.dumps({"version": VERSION, "shape": agent.shape, **header}))
        parts = {name: part.state_dict() for name, part in agent.parts().items()}
        with archive.open("network.pt", "w") as member:
            torch.save(parts.pop("network"), member)
        if agent.normalize:
            with tempfile.TemporaryDirectory() as folder:
                agent.collector.envs.save(Path(folder, "normalize.npz"))
                archive.write(Path(folder, "normalize.npz"), "normalize.npz")
        for number, arrays in enumerate(read_statistics(agent.collector.envs)):
            with archive.open(f"wrapper{number}.npz", "w") as member:
                np.savez(member, **arrays)
        if state is not None:
            with archive.open("learner.pt", "w", force_zip64=True) as member:
                torch.save(parts, member)
            with archive.open("state.pkl", "w", force_zip64=True) as member:  # Streamed: a replay memory is large.
                pickle.dump(({name: getattr(agent, name) for name in agent.KEPT}, state), member, protocol=5)


class Checkpoint:
    """The checkpoint at `path`, with its `header`, its network's `weights` and its wrappers' `statistics`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.opened() as archive:
            self.header = check_version(json.loads(archive.read("header.json")), path)
            self.weights = _tensors(archive, "network.pt")
            names = [name for name in archive.namelist() if name.startswith("wrapper")]
            self.statistics = [dict(np.load(io.BytesIO(archive.read(name)), allow_pickle=False)) for name in names]

    def normalize(self, envs: VectorEnv) -> VecNormalize:
        """Return `envs` under the saved statistics, frozen."""
        with tempfile.TemporaryDirectory() as folder, self.opened() as archive:
            return VecNormalize.load(archive.extract("normalize.npz", folder), envs)

    def state(self) -> dict[str, Any]:
        """Unpickle the `state` that was saved, with the agent's "parts" and "kept" attributes."""
        with self.opened() as archive:
            if "state.pkl" not in archive.namelist():
                raise ValueError(f"{self.path} holds only a policy, as best.ckpt does, so training cannot be resumed.")
            kept, state = Unpickler(archive.open("state.pkl")).load()
            return {**state, "kept": kept, "parts": {"network": self.weights, **_tensors(archive, "learner.pt")}}

    @contextmanager
    def opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, KeyError, EOFError, pickle.UnpicklingError, json.JSONDecodeError) as error:
            raise ValueError(f"{self.path} is damaged or is not an envkit checkpoint ({error}).") from error


def _tensors(archive: zipfile.ZipFile, name: str) -> dict[str, Any]:
    return torch.load(io.BytesIO(archive.read(name)), map_location="cpu", weights_only=True)
