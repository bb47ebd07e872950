import csv
import errno
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import example, given
from hypothesis import strategies as st

from envkit import LogError, load_results, make_env
from envkit.logs.writer import LogWriter

FILES = Path(__file__).parent / "files"
CLEAN = (FILES / "clean.monitor.csv").read_bytes()
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits or permissions")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "0.monitor.csv"


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=1_700_000_500.0)
    monkeypatch.setattr("envkit.logs.file.time", SimpleNamespace(time=lambda: now.seconds))
    return now


def start(code, *args):
    script = f"import sys\nfrom envkit.logs.writer import LogWriter\n{code}"
    command = [sys.executable, "-c", script, *map(str, args)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_each_row_is_on_disk_when_write_returns(path, clock):
    writer = LogWriter(path, "Toy-v0", ["won"])
    clock.seconds += 2.5
    row = writer.write(np.float32(1.5), np.int64(3), {"won": np.True_, "other": 1})
    comment, heading, line = path.read_text().splitlines()
    header = json.loads(comment.removeprefix("#"))
    assert header == {"t_start": 1_700_000_500, "env_id": "Toy-v0", "envkit_log_version": 1}
    assert (heading, line) == ("r,l,t,won", "1.5,3,2.5,True")
    assert row == {"r": 1.5, "l": 3, "t": 2.5, "won": True}


def test_without_a_path_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert LogWriter(None).write(2, 3).keys() == {"r", "l", "t"}
    assert not os.listdir()


@pytest.mark.parametrize(
    ("given_name", "file"),
    [("", "monitor.csv"), ("new/", "new/monitor.csv"), ("a/b/3", "a/b/3.monitor.csv"), ("log.csv", "log.csv")],
)
def test_file_names(tmp_path, given_name, file):
    LogWriter(f"{tmp_path}/{given_name}").write(1, 2)
    assert load_results(tmp_path / file)["l"].tolist() == [2]


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = LogWriter("logs/0")
    monkeypatch.chdir("logs")
    writer.write(1, 2)
    assert len(load_results(tmp_path / "logs")) == 1


@pytest.mark.parametrize(
    "name", ["clean", "baselines-header", "mixed-line-ends", "windows-blank-rows", "torn-last-row"]
)
def test_a_second_run_appends_under_the_first_header(path, name, clock):
    shutil.copy(FILES / f"{name}.monitor.csv", path)
    row = LogWriter(path, "Toy-v0").write(8, 9)
    results = load_results(path)
    assert results[["r", "l"]].values.tolist() == [[10.5, 11], [-3, 7], [200, 200], [8, 9]]
    assert results["t"].iloc[-1] == row["t"] == 500
    assert path.read_text().count("#") == 1


@pytest.mark.parametrize(
    ("log", "keywords"),
    [(CLEAN, []), (CLEAN.splitlines()[0] + b'\nr,l,t,note\n10.5,11,1e-05,"a\n""b"",\n"\n-3.0,7,1.5,"x,y"\n', ["note"])],
)
def test_a_new_run_after_a_cut_at_any_byte(path, log, keywords):
    for size in range(len(log) + 1):
        path.write_bytes(log[:size])
        before = load_results(path)[["r", "l"]].values.tolist()
        LogWriter(path, "Toy-v0", keywords).write(8, 9, {"note": "new"})
        assert before == [[10.5, 11], [-3, 7], [200, 200]][: len(before)]
        assert load_results(path)[["r", "l"]].values.tolist() == [*before, [8, 9]]
        assert b"\n" * 2 not in path.read_bytes()
    assert len(before) >= 2


@pytest.mark.parametrize(
    "content",
    [
        *((FILES / f"{name}.monitor.csv").read_bytes() for name in ("bom", "no-comment-line", "spreadsheet-semicolon")),
        CLEAN.replace(b"r,l,t", b"r,l,t,won"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b"-3.0", b'"-3.0'),
        b"my notes",
        b"\nmy notes",
    ],
)
def test_a_file_with_another_layout_is_left_alone(path, content):
    path.write_bytes(content)
    for r in (1, 2):
        with pytest.warns(UserWarning, match=r"logs to .*0-2\.monitor\.csv"):
            writer = LogWriter(path)
        writer.write(r, 5)
    assert path.read_bytes() == content
    assert load_results(writer.path)["r"].tolist() == [1, 2]


def test_a_newer_format_is_refused(path):
    path.write_bytes(CLEAN.replace(b"{", b'{"envkit_log_version": 2, '))
    with pytest.raises(ValueError, match=r"0\.monitor\.csv.*version 2"):
        LogWriter(path)


def test_writers_of_one_process_share_the_file(path):
    first = LogWriter(path)
    first.write(1, 1)
    for r, writer in enumerate([LogWriter(path), first, pickle.loads(pickle.dumps(first)), first], 2):
        writer.write(r, 1)
    assert load_results(path)["r"].tolist() == [1, 2, 3, 4, 5]


def test_two_live_processes_get_a_file_each(path):
    code = "w = LogWriter(sys.argv[1]); print(flush=True); input()\nfor l in range(300): w.write(int(sys.argv[2]), l)"
    runs = [start(code, path, r) for r in (1, 2)]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        print(file=run.stdin, flush=True)
    assert "".join(run.communicate()[1] for run in runs).count("being written by another process") == 1
    files = load_results(path.parent).groupby("source", observed=True)
    assert sorted(rows[["r", "l"]].values.tolist() for _, rows in files) == [
        [[r, length] for length in range(300)] for r in (1, 2)
    ]


def test_a_killed_run_keeps_every_finished_episode(path):
    run = start("w = LogWriter(sys.argv[1])\nfor l in range(10**9): w.write(l / 2, l); print(l, flush=True)", path)
    for _ in range(200):
        run.stdout.readline()
    run.kill()
    run.communicate()
    LogWriter(path).write(-1, 0)
    *old, new = load_results(path)[["r", "l"]].values.tolist()
    assert len(old) >= 200
    assert old == [[length / 2, length] for length in range(len(old))]
    assert new == [-1, 0]


def test_a_deleted_folder_comes_back_with_a_header(tmp_path):
    writer = LogWriter(tmp_path / "logs" / "0")
    shutil.rmtree(tmp_path / "logs")
    writer.write(1, 2)
    assert load_results(tmp_path / "logs")["l"].tolist() == [2]


def test_writers_hold_no_files_open(tmp_path):
    writers = [LogWriter(tmp_path / str(rank)) for rank in range(512)]
    for writer in writers:
        writer.write(1, 1)
    assert not [file for file in psutil.Process().open_files() if tmp_path.name in file.path]
    assert len(os.listdir(tmp_path)) == 512


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_fails_at_once(path):
    path.parent.chmod(0o500)
    try:
        with pytest.raises(PermissionError, match=r"0\.monitor\.csv"):
            LogWriter(path)
    finally:
        path.parent.chmod(0o700)


def test_a_file_in_place_of_the_folder_fails_at_once(path):
    path.touch()
    with pytest.raises(OSError, match=r"Cannot write.*1\.monitor\.csv") as caught:
        LogWriter(path / "1.monitor.csv")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), Path(copy.filename).name) == (LogError, str(caught.value), "1.monitor.csv")


def test_another_envs_log_is_left_alone(path):
    LogWriter(path, "Pong").write(1, 1)
    before = path.read_bytes()
    for _ in range(2):
        with pytest.warns(UserWarning, match="log of Pong, not of Breakout"):
            LogWriter(path, "Breakout").write(2, 2)
    assert path.read_bytes() == before
    assert load_results(path.with_name("0-2.monitor.csv"))["r"].tolist() == [2, 2]


@posix_only
def test_running_out_of_room_names_the_file_and_leaves_whole_rows(path):
    path.write_bytes(CLEAN)
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({len(CLEAN) + 4},) * 2)"
    error = start(f"w = LogWriter(sys.argv[1]); {limit}; w.write(123456, 7)", path).communicate()[1].splitlines()[-1]
    assert f"[Errno {errno.EFBIG}] Cannot write the Monitor log" in error and path.name in error
    assert path.read_bytes() == CLEAN


def test_a_missing_keyword_warns_once_and_keeps_the_episode(path):
    writer = LogWriter(path, info_keywords=["wno"])
    with pytest.warns(UserWarning, match="wno.*won") as caught:
        for _ in range(2):
            writer.write(1, 2, {"won": True})
    assert len(caught) == 1
    assert load_results(path)["wno"].isna().tolist() == [True, True]


@pytest.mark.parametrize("keywords", ["won", ["r"], ["a", "a"], [""], [3], ["a\nb"]])
def test_bad_keywords(keywords):
    with pytest.raises((TypeError, ValueError), match="info_keywords"):
        LogWriter(None, info_keywords=keywords)


AWKWARD = [
    "=1+1",
    " =A1",
    "+x",
    "-",
    "@a",
    "\tx",
    "'=x",
    "'tis",
    "007",
    "1,234",
    "NA",
    "nan",
    "True",
    "",
    " ",
    "é\r\n1,2,3\r",
    "#",
]
TEXT = st.text("=+-@'\",;#\r\n\t 01.eé") | st.text(st.characters(codec="utf-8", exclude_characters="\0"))


@given(st.lists(TEXT, min_size=1), st.booleans())
@example(AWKWARD, False)
@example(AWKWARD, True)
def test_text_reads_back_the_same_and_is_no_formula(tmp_path_factory, texts, slow_path):
    writer = LogWriter(tmp_path_factory.mktemp("text"), info_keywords=["note"])
    for text in texts:
        writer.write(1, 1, {"note": text})
    with open(writer.path, newline="", encoding="utf-8") as file:
        cells = [row[3] for row in list(csv.reader(file))[2:]]
    assert len(cells) == len(texts)
    assert not any(cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    if slow_path:
        with open(writer.path, "a") as file:
            file.write("# a remark\n")
    assert load_results(writer.path)["note"].tolist() == texts


@given(
    st.lists(st.tuples(st.floats(), st.integers(0, 2**40), st.floats(), st.integers(-9, 9), st.booleans()), min_size=1)
)
def test_numbers_read_back_exactly(tmp_path_factory, rows):
    writer = LogWriter(tmp_path_factory.mktemp("numbers"), info_keywords=["x", "n", "won"])
    for r, length, x, n, won in rows:
        writer.write(r, length, {"x": x, "n": np.int8(n), "won": won})
    results = load_results(writer.path)[["r", "l", "x", "n", "won"]]
    assert [dtype.kind for dtype in results.dtypes] == list("fifib")
    np.testing.assert_array_equal(results.to_numpy(float), np.array(rows, float))


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped", "ignore:.*infinity")
def test_checked_forgotten_and_new_envs_on_one_folder_lose_nothing(tmp_path):
    def episode(env):
        env.reset()
        while "episode" not in (info := env.step(0)[4]):
            pass
        return info["episode"]["r"]

    old = make_env("CartPole-v1", seed=0, log_dir=tmp_path)
    returns = [episode(old)]
    check_env(old, skip_render_check=True)
    returns += map(episode, [make_env("CartPole-v1", seed=1, log_dir=tmp_path), old])
    assert [path.name for path in tmp_path.glob("*.csv")] == ["0.monitor.csv"]
    assert load_results(tmp_path)["r"].tolist() == returns


def test_an_array_or_a_tensor_of_one_number_is_that_number(path):
    torch = pytest.importorskip("torch")
    values = [torch.tensor(1 / 3, requires_grad=True), torch.tensor([[1 / 3]]), np.float32([1 / 3])]
    writer = LogWriter(path, info_keywords=["x"])
    for value in values:
        writer.write(1, 1, {"x": value})
    assert load_results(path)["x"].tolist() == [float(np.float32(1 / 3))] * 3


@pytest.mark.parametrize("text", ["a;=1+1;b", "a\t@b", "a\n-b", 'a;"+1"', "a;'=1", "; =1"])
def test_text_is_no_formula_where_semicolons_or_tabs_separate(path, text):
    LogWriter(path, text, ["note"]).write(1, 1, {"note": text})
    assert not re.search(r'[,;\t\n]["\s]*[=+\-@]', path.read_text())
    assert (load_results(path)["note"][0], load_results(path).attrs["env_id"]) == (text, text)
