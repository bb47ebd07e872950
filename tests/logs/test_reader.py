import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envkit import load_results
from envkit.logs.writer import LogWriter

FILES = sorted((Path(__file__).parent / "files").glob("*.monitor.*"))
HEADER = '#{"t_start": 1700000000.0, "env_id": "Toy-v0"}\n'
ROWS = "10.5,11,0.25\n-3.0,7,1.5\n200.0,200,4.125\n"
CLEAN = HEADER + "r,l,t\n" + ROWS
EPISODES = [[10.5, 11, 0.25], [-3, 7, 1.5], [200, 200, 4.125]]


@pytest.fixture
def load(tmp_path):
    def load(content, name="0.monitor.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_results(tmp_path / name)

    return load


def episodes(results):
    return results[["r", "l", "t"]].values.tolist()


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_each_way_of_saving_gives_the_same_table(tmp_path, file):
    folder = tmp_path / "[done] run"
    folder.mkdir()
    shutil.copy(file, folder)
    results = load_results(folder)
    assert episodes(results) == EPISODES
    assert results.dtypes.astype(str).to_dict() == {
        "r": "float64",
        "l": "int64",
        "t": "float64",
        "source": "category",
        "steps": "int64",
    }
    assert results.attrs["env_id"] == (None if "no-comment" in file.name else "Toy-v0")


def test_the_files_kept_their_bytes():
    assert len(FILES) == 10
    assert FILES[-1].read_bytes().endswith(b"4.125\r\r\n")


SAVED = {
    "no last line end": CLEAN[:-1],
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "title and sep": "sep=;\nMy run\n\n" + HEADER + ("r,l,t\n" + ROWS).replace(",", ";"),
    "spaces and capitals": HEADER + " R , L , T \n" + ROWS.replace(",", " , "),
    "aligned with spaces": HEADER + ("r,l,t\n" + ROWS).replace(",", "   "),
    "empty rows and columns": HEADER + ",,,,\n,r,l,t,\n,10.5,11,0.25,\n,,,,\n,-3,7,1.5,\n\n,200,200,4.125,",
    "pandas index": ",r,l,t\n0,10.5,11.0,0.25\n1,-3,7.0,1.5\n2,200,200.0,4.125\n",
    "columns moved": HEADER + "t,l,r\n0.25,11,10.5\n1.5,7,-3\n4.125,200,200\n",
    "sorted by return": HEADER + "r,l,t\n200,200,4.125\n10.5,11,0.25\n-3,7,1.5\n",
    "quoted decimal commas": HEADER + '"r","l","t"\n"10,5",11,"0,25"\n\u22123,7,"1,5"\n2E+02,200,"4,125"\n',
    "remarks": CLEAN.replace("-3.0", "# restarted here\n-\uff13"),
    "zeros after a power cut": CLEAN + "17.0,1" + "\0" * 50,
    "joined with cat": CLEAN.replace("200.0,200,4.125", HEADER.replace("00.0", "04.0") + "r,l,t\n200,200,0.125"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(load, name):
    assert episodes(load(SAVED[name])) == EPISODES


@pytest.mark.parametrize(
    "content",
    [
        'r,l,t\n"1,234.5","2,000",3\n',
        "r;l;t\n1.234,5;2.000;3\n",
        "r;l;t\n1\u00a0234,5;2 000;3\n",
        "r;l;t\n1'234.5;2'000;3",
    ],
)
def test_grouped_thousands(load, content):
    assert episodes(load(content)) == [[1234.5, 2000, 3]]


def test_extra_columns_follow_the_decimal_comma(load):
    results = load("r;l;t;x;won;note\n1,5;2;3;0,25;TRUE;a,b\n1;2;4;1,125;FALSE;\n")
    assert results[["x", "won"]].values.tolist() == [[0.25, True], [1.125, False]]
    assert results["note"][0] == "a,b" and pd.isna(results["note"][1])


def test_extra_columns_that_change_kind_or_are_padded(load):
    assert load('r,l,t,x,y\n1,2,3,1,1\n1,2,4,0.5,"1,234.5"\n')[["x", "y"]].values.tolist() == [[1, 1], [0.5, 1234.5]]
    assert load('r,l,t,x\n1,2,3,1\n1,2,4,"1,2"\n')["x"].tolist() == [1, "1,2"]
    assert load('r, l, t, x\n1, 2, 3, "a, b"\n')["x"].tolist() == ["a, b"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["True", "False"], [True, False]),
        (["False", "Falsely"], [False, "Falsely"]),
        (["TRUE", "→"], [True, "→"]),
        (["7", "7.5"], [7, 7.5]),
        (["7", str(2**70)], [7, 2**70]),
    ],
)
@pytest.mark.parametrize("repeats", [1, 8000], ids=["short", "long"])
def test_an_extra_columns_first_cell_does_not_decide_the_rest(load, cells, values, repeats):
    assert load("r,l,t,x\n" + "".join(f"1,2,3,{cell}\n" for cell in cells) * repeats)["x"].tolist() == values * repeats


@pytest.mark.parametrize("row", ["1,2", "1,2,3,4", "1,2.5,3", ",2,3", "True,2,3"])
def test_a_fault_in_a_long_log(load, row):
    with pytest.raises(ValueError, match="line 20002"):
        load("r,l,t\n" + "1.5,2,3\n" * 20_000 + f"{row}\n1,2,3\n")


def test_windows_1252_is_read_with_a_warning(load):
    with pytest.warns(UserWarning, match="is not UTF-8"):
        assert load("r,l,t,note\n1,2,3,café\n".encode("cp1252"))["note"].tolist() == ["café"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("-3.0", "oops"), "line 4: r is 'oops', which is not a number"),
        (CLEAN.replace("-3.0", "#VALUE!"), "line 4: r is '#VALUE!'"),
        (CLEAN.replace("-3.0", "").replace("\n", "\r\r\n"), "line 4: r is empty"),
        (CLEAN.replace(",7,", ",7.5,"), "line 4: l is '7.5', which is not a number of steps"),
        (CLEAN.replace(",7,", ",-7,"), "line 4: l is '-7'"),
        (CLEAN.replace("1.5\n", "nan\n"), "line 4: t is 'nan'"),
        (CLEAN.replace(",7,1.5", ",7"), "line 4: t is empty"),
        (CLEAN.replace("0.25\n", "0.25"), "line 3: 5 cells stand under 3 column names"),
        (CLEAN.replace("-3.0", '"-3.0'), "line 4: a quote opens and never closes"),
        (CLEAN + "Total,218,\n", "line 6: r is 'Total'"),
        (HEADER + ROWS, "line 2: expected the column names r,l,t"),
        (CLEAN.replace("r,l,t", "r,l,t,r"), "line 2: two columns are named 'r'"),
        (CLEAN.replace("}", ""), "line 1: the header is not JSON"),
        (CLEAN.replace("1700000000.0", '"noon"'), "line 1: the header is not JSON with a t_start in seconds"),
        (CLEAN.replace("{", '{"envkit_log_version": 2, '), "line 1: the log has format version 2"),
        ("r;l;t\n1,234;5;6\n", "line 2: r is '1,234', which may mean 1234 or 1.234"),
        ("t,l,r\n1,2,3", "line 2: the file stops in column r"),
        ('r,l,t,note\n1,2,3,"a\nb"\n1,x,3,c\n', "line 4: l is 'x'"),
        (b"PK\x03\x04\x14\0\0", "line 1: expected the column names r,l,t but found NUL bytes, as in a workbook"),
        (CLEAN.encode("utf-16-le"), "line 1: expected the column names r,l,t but found NUL bytes"),
    ],
)
def test_a_fault_names_the_file_the_line_and_the_cause(load, content, message):
    with pytest.raises(ValueError) as caught:
        load(content)
    assert f"0.monitor.csv, {message}" in str(caught.value)


@pytest.mark.parametrize(("name", "kind"), [("evaluations.npz", "NumPy data"), ("a.xlsx", "a workbook")])
def test_another_kind_of_file_is_named(load, name, kind):
    with pytest.raises(ValueError, match=f"{name} is {kind}"):
        load(b"PK\x03\x04", name)


def test_a_fault_in_json_lines(load):
    with pytest.raises(ValueError, match=r"0\.monitor\.json, line 2: expected an object with the keys"):
        load('{"t_start": 1}\n{"r": 1}\n', "0.monitor.json")


@pytest.mark.parametrize("content", ["", "\n", HEADER, HEADER + "r,l,t", HEADER + "r,l,t\n\n"])
def test_no_rows_is_no_error(load, content):
    results = load(content)
    assert results.empty and list(results) == ["r", "l", "t", "source", "steps"]


@pytest.mark.filterwarnings("ignore:.*not UTF-8")
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_each_file_cut_at_any_byte(load, file):
    data = file.read_bytes()
    for size in range(len(data) + 1):
        results = load(data[:size], file.name)
        found = sorted(zip(results["r"], results["l"], strict=True))
        assert found == sorted((r, length) for r, length, _ in EPISODES[: len(found)])
    assert len(found) == 3


@pytest.mark.filterwarnings("ignore:.*not UTF-8")
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.floats(allow_nan=False), st.integers(0, 10**6), st.text('=,;"\r\n 1é', max_size=6)), max_size=4
    ),
    st.booleans(),
)
def test_a_written_log_cut_at_any_byte(tmp_path_factory, rows, with_text):
    writer = LogWriter(tmp_path_factory.mktemp("cut"), "Toy-v0", ["note"] if with_text else [])
    path, ends = Path(writer.path), []
    for r, length, note in rows:
        writer.write(r, length, {"note": note})
        ends.append(path.stat().st_size - 1)  # Whole, even without its line end.
    data = path.read_bytes()
    for size in range(data.index(b"r,l,t"), len(data) + 1):
        path.write_bytes(data[:size])
        results = load_results(path)
        assert len(results) >= sum(end <= size for end in ends)
        assert sorted(zip(results["r"], results["l"], strict=True)) == sorted(row[:2] for row in rows[: len(results)])


def test_a_folder_is_merged_on_one_clock(tmp_path):
    (tmp_path / "0.monitor.csv").write_text('#{"t_start": 100}\nr,l,t,steps\n1,10,1,7\n3,30,12,8\n')
    (tmp_path / "1.monitor.csv").write_text('#{"t_start": 110}\nr,l,t,note\n2,20,0.5,hi\n')
    (tmp_path / "2.monitor.csv").touch()
    (tmp_path / "._0.monitor.csv").write_bytes(b"\0\5\26\7Mac OS X")
    (tmp_path / "progress.csv").write_text("a,b\n1,2\n")
    results = load_results(tmp_path)
    assert episodes(results) == [[1, 10, 1], [2, 20, 10.5], [3, 30, 12]]
    assert results["steps"].tolist() == [10, 30, 60]
    assert results["source"].tolist() == ["0.monitor.csv", "1.monitor.csv", "0.monitor.csv"]
    assert results["info_steps"].fillna(0).tolist() == [7, 0, 8]
    assert results["note"].fillna("").tolist() == ["", "hi", ""]
    assert results.attrs["t_start"] == 100


def test_a_path_without_logs(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        load_results(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="holds no Monitor logs"):
        load_results(tmp_path)
    LogWriter(tmp_path / "seed1" / "0")
    with pytest.raises(FileNotFoundError, match=r"one run at a time, such as .*seed1"):
        load_results(tmp_path)


def test_the_stored_sample_of_version_1():
    results = load_results(Path(__file__).parents[1] / "samples" / "log-v1.monitor.csv")
    assert results[["r", "l", "won", "note"]].values.tolist() == [
        [0.1 + 0.2, 11, True, "=1+1"],
        [-3, 7, False, 'a, "b"\nc'],
        [200, 200, True, "007"],
    ]
    assert results.attrs["env_id"] == "Toy-v0"


def test_stable_baselines3_reads_ours_and_we_read_theirs(tmp_path):
    from stable_baselines3.common import monitor

    theirs = monitor.ResultsWriter(str(tmp_path / "0"), {"t_start": 1700000000.0, "env_id": "Toy-v0"}, ("note",))
    theirs.write_row({"r": 1.5, "l": 2, "t": 0.5, "note": "a,b"})
    theirs.file_handler.write("17.0,1")
    theirs.close()
    for rank in (0, 1):
        LogWriter(tmp_path / str(rank), "Toy-v0", ["note"]).write(rank, 9, {"note": "c\nd"})
    expected = [[1.5, 2, "a,b"], [0, 9, "c\nd"], [1, 9, "c\nd"]]
    for results in (load_results(tmp_path), monitor.load_results(str(tmp_path))):
        assert results[["r", "l", "note"]].values.tolist() == expected


def write_log(path, env_id, rows, t_start=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#{{"t_start": {t_start}, "env_id": "{env_id}"}}\n{rows}')


def test_a_tree_has_runs_with_their_own_clocks(tmp_path):
    write_log(tmp_path / "a/0/0.monitor.csv", "Pong-v0", "r,l,t,run\n1,10,1,x\n2,10,3,y\n", 100)
    write_log(tmp_path / "a/0/1.monitor.csv", "Pong-v0", "r,l,t\n3,5,1\n", 101)
    write_log(tmp_path / "a/0/eval/0.monitor.csv", "None", "r,l,t\n4,7,1\n", 500)
    write_log(tmp_path / "b/0.monitor.csv", "Maze-v0", "r,l,t\n5,2,1\n", 50)
    results = load_results(tmp_path, recursive=True)
    assert results[["run", "r", "t", "steps"]].values.tolist() == [
        ["a/0", 1, 1, 10],
        ["a/0", 3, 2, 15],
        ["a/0", 2, 3, 25],
        ["a/0/eval", 4, 1, 7],
        ["b", 5, 1, 2],
    ]
    assert results["env_id"].dropna().tolist() == ["Pong-v0"] * 3 + ["Maze-v0"]
    assert results["info_run"].dropna().tolist() == ["x", "y"]
    assert results.attrs == {"t_start": 50, "env_id": None}


@pytest.mark.parametrize("how", ["two files", "joined with cat", "a column"])
def test_different_envs_in_one_folder_are_named(tmp_path, how):
    if how == "a column":
        (tmp_path / "monitor.csv").write_text("r,l,t,env_id\n1,1,1,Pong-v0\n2,1,2,Maze-v0\n3,1,3,Pong-v0\n")
    else:
        write_log(tmp_path / "0.monitor.csv", "Pong-v0", "r,l,t\n1,1,1\n3,1,3\n")
        with (tmp_path / ("1.monitor.csv" if how == "two files" else "0.monitor.csv")).open("a") as log:
            log.write('#{"t_start": 0, "env_id": "Maze-v0"}\nr,l,t\n2,1,2\n')
    results = load_results(tmp_path)
    assert list(results) == ["r", "l", "t", "source", "steps", "env_id"]
    assert results["env_id"].tolist() == ["Pong-v0", "Maze-v0", "Pong-v0"] and results.attrs["env_id"] is None


def test_utf_8_is_never_taken_for_another_encoding(load):
    content = "r,l,t,x,note\r1.234,1586,0.25,2.5,Müller €\r3.0,575,1.25,2.5,'=1\r10.5,731,2.25,2,é".encode()
    assert load(content)["note"].tolist() == ["Müller €", "=1", "é"]
    for note in ("→", "\u2212", "é", "한", "½²ÿþ"):
        assert load(f"r,l,t,note\n1,2,3,{note}\n4,5,6,ok\n")["note"].tolist() == [note, "ok"]


def test_zeros_inside_a_number_do_not_cut_it_short(load):
    with pytest.raises(ValueError, match="line 4: r is"):
        load(CLEAN.replace("-3.0", "1\0\0\0" + "3.0") + "\n" * 50)


@pytest.mark.parametrize("spelling", ["{:.15g}", "{:.16g}", "{!r}", "{:.6f}", "{:.9e}", "{:.9E}", "{:.3e}", "{:.13f}"])
@pytest.mark.parametrize("size", [1e-30, 1e-7, 1, 1e7, 1e30])
def test_floats_are_exact_however_they_are_spelled(load, spelling, size):
    rng = random.Random(0)
    cells = [spelling.format(rng.uniform(1, 10) * size) for _ in range(5000)]
    results = load("r,l,t,x\n" + "".join(f"{cell},1,1,-{cell}\n" for cell in cells))
    assert results["r"].tolist() == (-results["x"]).tolist() == list(map(float, cells))


@pytest.mark.filterwarnings("ignore:.*not UTF-8")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
@pytest.mark.parametrize("top", ["", HEADER, "Übersicht \u2013 2024\n"])
def test_text_is_the_same_in_each_encoding(load, top, encoding):
    for note in ("Müller €", "café", "½²ÿþ"):
        assert load(f"{top}r,l,t,Größe\n1,2,3,{note}\n".encode(encoding))["Größe"].tolist() == [note]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_last_cell_that_is_not_ascii_needs_no_line_end(load, encoding):
    assert load(f"{HEADER}r,l,t,note\n1,2,3,café 한".encode(encoding))["note"].tolist() == ["café 한"]
    assert load(f"{HEADER}r,l,t,note\n1,2,3,café".encode(encoding))["note"].tolist() == ["café"]
