"""Stopping and resuming loses nothing, and changes no file that the run did not write."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest

from envkit.agents import train
from envkit.agents.checkpoints import Checkpoint
from envkit.agents.networks import ActorCritic
from tests.agents.runs import PPO, SAMPLE, after_update, assert_same_run, contents, crash, rows

LOG = b'#{"t_start": 1.0}\nr,l,t\n5,5,1\n'
USERS_FILES = ["eval.monitor.csv", "monitor.csv", "2.monitor.csv", "0-2.monitor.csv", ".mine.ckpt.0123abcd.partial"]


def crashed_run(run_dir, monkeypatch, at):
    after_update(monkeypatch, "ppo", at, crash)
    with pytest.raises(MemoryError):
        train("ppo", "CartPole-v1", run_dir, 4000, **PPO)


def as_first_release(run_dir):
    """Take out what 0.1.0 did not store. It noted the size of every log in the folder, whoever had written it."""
    description = json.loads((run_dir / "run.json").read_text())
    del description["checkpointed"], description["settings"]["imports"], description["settings"]["wrappers"]
    (run_dir / "run.json").write_text(json.dumps(description))
    with zipfile.ZipFile(run_dir / "latest.ckpt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members["header.json"])
    sizes = {f"{rank}.monitor.csv": position[1] for rank, position in enumerate(header.pop("log_positions"))}
    header["log_sizes"] = {**sizes, "eval.monitor.csv": 24}
    with zipfile.ZipFile(run_dir / "latest.ckpt", "w") as archive:
        for name, data in {**members, "header.json": json.dumps(header)}.items():
            archive.writestr(name, data)


@pytest.mark.parametrize(("at", "released"), [(300, False), (700, False), (700, True)])
def test_resuming_leaves_the_users_files_alone(at, released, whole, tmp_path, monkeypatch):
    crashed_run(tmp_path, monkeypatch, at)
    if released:
        as_first_release(tmp_path)
    for name in [*USERS_FILES, ".latest.ckpt.0123abcd.partial"]:
        (tmp_path / name).write_bytes(LOG)
    train("ppo", "CartPole-v1", tmp_path, resume=True)
    for name in USERS_FILES:
        assert (tmp_path / name).read_bytes() == LOG
        (tmp_path / name).unlink()
    assert {name for name in contents(tmp_path) if "undone" not in name} == contents(whole).keys()
    assert_same_run(whole, tmp_path)


@pytest.mark.parametrize("released", [False, True])
def test_a_lost_checkpoint_is_not_taken_for_an_early_crash(released, tmp_path, monkeypatch):
    after_update(monkeypatch, "ppo", 200, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        train("ppo", "CartPole-v1", tmp_path, 4000, **PPO)
    if released:
        as_first_release(tmp_path)
    (tmp_path / "latest.ckpt").unlink()
    before = contents(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"latest\.ckpt is missing"):
        train("ppo", "CartPole-v1", tmp_path, 5000, resume=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("latest.ckpt", lambda files: files["best.ckpt"], "only a policy"),
        ("latest.ckpt", lambda files: files["latest.ckpt"].replace(b"observations", b"OBSERVATIONS"), "damaged"),
        ("metrics.jsonl", lambda files: files["metrics.jsonl"].replace(b"steps", b"x"), "was edited"),
    ],
)
def test_a_refused_resume_changes_nothing(name, change, message, tmp_path, monkeypatch):
    crashed_run(tmp_path, monkeypatch, 700)
    (tmp_path / name).write_bytes(change(contents(tmp_path)))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        train("ppo", "CartPole-v1", tmp_path, 5000, resume=True)
    assert contents(tmp_path) == before


def test_a_new_run_does_not_mix_with_other_logs(tmp_path):
    (tmp_path / "eval.monitor.csv").write_bytes(LOG)
    with pytest.raises(FileExistsError, match=r"holds eval\.monitor\.csv"):
        train("ppo", "CartPole-v1", tmp_path, 100, **PPO)
    assert contents(tmp_path) == {"eval.monitor.csv": LOG}


@pytest.mark.filterwarnings("error:This resume is not bit-exact")
def test_a_stored_version_1_run_resumes_with_its_own_envs_only(tmp_path):
    run_dir = shutil.copytree(SAMPLE, tmp_path / "run")
    with pytest.raises(ValueError, match=r"has wrappers=\[\]"):
        train("ppo", "Pendulum-v1", run_dir, 300, resume=True, wrappers=["ClipReward"])
    assert train("ppo", "Pendulum-v1", run_dir, 300, resume=True)["steps"] == 300


@pytest.mark.parametrize(("second", "saved"), [(signal.SIGTERM, 500), (signal.SIGINT, 400)])
def test_only_a_second_ctrl_c_stops_without_saving(second, saved, tmp_path, monkeypatch):
    after_update(monkeypatch, "ppo", 500, lambda: [signal.raise_signal(number) for number in (signal.SIGTERM, second)])
    with pytest.raises(KeyboardInterrupt):
        train("ppo", "CartPole-v1", tmp_path, 4000, **PPO)
    assert Checkpoint(tmp_path / "latest.ckpt").header["steps"] == saved


@pytest.mark.parametrize("at", [400, 4000])
def test_a_stop_during_an_evaluation_leaves_it_to_the_resumed_run(at, whole, tmp_path, monkeypatch):
    def stop_at_the_next_action():
        monkeypatch.setattr(ActorCritic, "act", lambda *_: signal.raise_signal(signal.SIGTERM) or 0 * act(*_))

    act = ActorCritic.act
    after_update(monkeypatch, "ppo", at, stop_at_the_next_action)
    with pytest.raises(KeyboardInterrupt):
        train("ppo", "CartPole-v1", tmp_path, 4000, **PPO)
    monkeypatch.undo()
    assert (Checkpoint(tmp_path / "latest.ckpt").header["steps"], rows(tmp_path)[-1]["steps"]) == (at, at - 100)
    train("ppo", "CartPole-v1", tmp_path, resume=True)
    assert_same_run(whole, tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM that a process can catch")
def test_sigterm_to_every_process_of_the_job_resumes_exactly(tmp_path):
    job, unbroken = tmp_path / "job", tmp_path / "unbroken"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in {**PPO, "backend": "subproc"}.items()]
    command = [sys.executable, "-m", "envkit", "train", "ppo", "CartPole-v1", "--steps=10000000", f"--run-dir={job}"]
    with subprocess.Popen([*command, *flags], start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not (job / "metrics.jsonl").exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.005)
            os.killpg(process.pid, signal.SIGTERM)
            printed = process.communicate()[1]
        finally:
            process.kill()
    assert "Saved step" in printed
    saved = Checkpoint(job / "latest.ckpt").header["steps"]
    assert (process.returncode, f"Saved step {saved}." in printed) == (130, True)
    train("ppo", "CartPole-v1", job, saved + 300, resume=True, backend="dummy")
    train("ppo", "CartPole-v1", unbroken, saved + 300, **PPO)
    assert_same_run(unbroken, job)
