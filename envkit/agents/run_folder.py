"""The files of one training run."""

from __future__ import annotations

import json
import os
import platform
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import filelock

from envkit.system.files import atomic_write
from envkit.version import VERSION as ENVKIT_VERSION

VERSION = 1  # Of the folder and of its checkpoints.


class RunFolder:
    """A run's files. The folder may hold the user's own too, so none is ever changed because it matches a pattern."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.description, self.metrics = self.path / "run.json", self.path / "metrics.jsonl"
        self.latest, self.best = self.path / "latest.ckpt", self.path / "best.ckpt"

    def logs(self, n_envs: int) -> list[Path]:
        """The files that a run with `n_envs` envs appends to, as far as they exist."""
        monitors = [self.path / f"{rank}.monitor.csv" for rank in range(n_envs)]
        return [path for path in (*monitors, self.metrics) if path.exists()]

    def files(self) -> list[Path]:
        """Whatever a new run would overwrite, or mix its episodes with."""
        named = (self.description, self.latest, self.best, self.metrics)
        return [*(path for path in named if path.exists()), *sorted(self.path.glob("*monitor.csv"))]

    def check_unused(self) -> None:
        if self.description.exists():
            raise FileExistsError(f"{self.path} already holds a run. Add --resume, or choose another --run-dir.")
        if found := self.files():
            raise FileExistsError(f"{self.path} already holds {found[0].name}. Move it, or choose another --run-dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out. The system lifts the lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"Another process is training in {self.path}. Stop it, or use another folder.") from None
        with lock:
            yield

    def read(self) -> dict[str, Any]:
        if not self.description.is_file():
            raise FileNotFoundError(f"{self.path} holds no run: it has no {self.description.name}.")
        try:
            description = json.loads(self.description.read_bytes())
        except ValueError as error:
            raise ValueError(f"{self.description} is damaged ({error}).") from None
        return check_version(description, self.description)

    def write(self, description: dict[str, Any]) -> None:
        with atomic_write(self.description) as file:
            file.write(json.dumps({"version": VERSION, **description}, indent=2).encode() + b"\n")

    def log(self, row: dict[str, Any]) -> None:
        with self.metrics.open("ab") as file:
            file.write(json.dumps(row).encode() + b"\n")

    def note_checkpoint(self) -> None:
        """Record that there has been a latest.ckpt, so that its loss is not mistaken for an early crash."""
        if not (description := self.read()).get("checkpointed"):
            self.write({**description, "checkpointed": True})

    def log_ends(self, n_envs: int) -> dict[str, dict[str, int]]:
        """Where each log ends now, for a checkpoint's header."""
        sizes = {path.name: path.stat().st_size for path in self.logs(n_envs)}
        checksums = {name: _checksum(self.path / name, size) for name, size in sizes.items()}
        return {"log_sizes": sizes, "log_checksums": checksums}

    def rewind(self, n_envs: int, header: dict[str, Any]) -> None:
        """Drop the rows that a killed run logged after the checkpoint with this header. They will be logged again."""
        # Early checkpoints have no checksums, and have sizes for the user's logs too.
        sizes, checksums = header.get("log_sizes", {}), header.get("log_checksums", {})
        cuts = {path: sizes.get(path.name, 0) for path in self.logs(n_envs)}
        cuts = {path: size for path, size in cuts.items() if path.stat().st_size > size}
        for path, size in cuts.items():
            if path.name in checksums and checksums[path.name] != _checksum(path, size):
                raise ValueError(
                    f"{path} was edited or replaced after the checkpoint, so resuming would cut it in the wrong place. "
                    "Put the original back, or move the file out of the folder."
                )
        for path, size in cuts.items():
            os.truncate(path, size)
        for checkpoint in (self.latest, self.best):
            for path in self.path.glob(f".{checkpoint.name}.{'[0-9a-f]' * 8}.partial"):  # From `atomic_write`.
                path.unlink()


def _checksum(path: Path, size: int) -> int:
    """Of the last few rows within the first `size` bytes, so that saving takes no longer as the logs grow."""
    with path.open("rb") as file:
        return zlib.crc32(file.read(size - file.seek(max(0, size - 4096))))


def check_version(header: Any, path: Path) -> dict[str, Any]:
    if not isinstance(header, dict) or not isinstance(header.get("version"), int):
        raise ValueError(f"{path} was not written by envkit train.")
    if header["version"] > VERSION:
        raise ValueError(f"{path} has version {header['version']}, and this envkit reads {VERSION}. Upgrade envkit.")
    return header


def provenance() -> dict[str, Any]:
    """What is needed, beside the settings, to repeat a run."""
    libraries = {name: _version(name) for name in ("torch", "numpy", "gymnasium", "ale-py")}
    checkout = Path(__file__).parents[2]
    return {
        "versions": {"python": platform.python_version(), "envkit": ENVKIT_VERSION, **libraries},
        "git_commit": {"envkit": _commit(checkout) if (checkout / ".git").exists() else None, "cwd": _commit(".")},
    }


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _commit(folder: str | Path) -> str | None:
    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10).stdout.decode().strip()

    try:
        return git("rev-parse", "HEAD") + ("-dirty" if git("status", "--porcelain", "-uno") else "")
    except (OSError, subprocess.SubprocessError):
        return None
