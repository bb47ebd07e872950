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

from envkit.agents.agent import Agent
from envkit.agents.run_folder import VERSION, check_version
from envkit.agents.wrapper_statistics import Statistics, read_statistics, statistics_in_snapshot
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
        if agent.settings.normalize:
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


def read_header(path: Path) -> dict[str, Any]:
    with _opened(path) as archive:
        header = json.loads(archive.read("header.json"))
    return check_version(header, path)


def read_network(path: Path) -> dict[str, torch.Tensor]:
    with _opened(path) as archive:
        return _read_tensors(archive, "network.pt")


def read_normalizer(path: Path, envs: Any) -> VecNormalize:
    """Return `envs` under the saved statistics, frozen."""
    with tempfile.TemporaryDirectory() as folder:
        with _opened(path) as archive:
            extracted = archive.extract("normalize.npz", folder)
        return VecNormalize.load(extracted, envs)


def read_wrapper_statistics(path: Path, from_snapshot: bool = False) -> Statistics:
    with _opened(path) as archive:
        if from_snapshot:
            return statistics_in_snapshot(archive.open("state.pkl"))
        names = [name for name in archive.namelist() if name.startswith("wrapper")]
        return [dict(np.load(io.BytesIO(archive.read(name)), allow_pickle=False)) for name in names]


def read_resumable(path: Path) -> dict[str, Any]:
    """Return the `state` that was saved, with the "header" and the agent's "parts" and "kept" attributes."""
    header = read_header(path)
    with _opened(path) as archive:
        if "state.pkl" not in archive.namelist():
            raise ValueError(f"{path} holds only a policy, as best.ckpt does, so training cannot be resumed from it.")
        parts = {"network": _read_tensors(archive, "network.pt"), **_read_tensors(archive, "learner.pt")}
        with archive.open("state.pkl") as member:
            kept, state = Unpickler(member).load()
    return {**state, "header": header, "parts": parts, "kept": kept}


def _read_tensors(archive: zipfile.ZipFile, name: str) -> dict[str, Any]:
    return torch.load(io.BytesIO(archive.read(name)), map_location="cpu", weights_only=True)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, KeyError, EOFError, pickle.UnpicklingError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged or is not an envkit checkpoint ({error}).") from error
