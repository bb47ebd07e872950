import csv
import json

import pytest

from envkit.cli import main
from envkit.reports import make_report
from tests.reports.test_scores import SCORES
from tests.reports.trees import write_run, write_tree


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tree(tmp_path / "runs", SCORES)


def test_the_command_prints_the_tasks_then_the_aggregates(runs, capsys):
    assert main(["report", "runs", "--last", "10", "-o", "out/a.md", "-o", "a.svg", "--figure", "intervals"]) == 0
    out, err = capsys.readouterr()
    assert "breakout 4.000 ± 2.646 (3) 0.080 40.0 ± 30.0 (3) 1.330" in " ".join(out.split())
    assert out.index("pong") < out.index("IQM") and err == ""
    assert "| breakout |" in (runs.parent / "out/a.md").read_text(encoding="utf-8")
    assert "Optimality gap" in (runs.parent / "a.svg").read_text(encoding="utf-8")


def test_json_is_all_that_is_printed(runs, capsys):
    assert main(["report", "runs", "--json", "-o", "a.json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == make_report("runs").to_dict() == json.loads((runs.parent / "a.json").read_text())


@pytest.mark.parametrize(
    ("words", "cause"),
    [("runs -o a.docx", ".tex"), ("runs --last 0", "--last"), ("nowhere", "nowhere"), ("runs --reference no", "no")],
)
def test_a_mistake_is_one_line(runs, capsys, words, cause):
    assert main(["report", *words.split()]) == 1
    out, err = capsys.readouterr()
    assert out == "" and cause in err and err.count("\n") == 1


def test_a_progress_bar(runs, capsys):
    make_report(runs, progress=True)
    assert "0/12" in capsys.readouterr().err


def test_names_stay_text(tmp_path):
    for method in ("=1+1", "[a](b) _c_ 5% & $x^2$ #{d}--e"):
        write_run(tmp_path / "runs" / method / "task/0", [1], "-<b>|\\x\n*")
    report = make_report(tmp_path / "runs", last=1)
    for suffix in ("md", "tex", "csv", "png"):
        report.save(tmp_path / f"a.{suffix}")
    markdown, latex = ((tmp_path / f"a.{suffix}").read_text(encoding="utf-8") for suffix in ("md", "tex"))
    assert r"\[a]\(b) \_c\_ 5% \& \$x^2\$ \#{d}--e" in markdown and r"| -\<b\>\|\\x\\n\* |" in markdown
    assert r"{[}a](b) \_c\_ 5\% \& \$x\textasciicircum{}2\$ \#\{d\}-{}-e" in latex
    assert r"-\textless{}b\textgreater{}\textbar{}\textbackslash{}x\textbackslash{}n{*} &" in latex
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["method"], rows[0]["task"], rows[0]["value"]) == ("'=1+1", "'-<b>|\\x\n*", "1.0")
    assert rows[-1]["note"].startswith("'=1+1, [a]") and "each have a single seed" in rows[-1]["note"]


def test_many_methods_get_a_row_each(tmp_path):
    report = make_report(write_tree(tmp_path, {f"m{i}/Pong": [i, i] for i in range(5)}), last=10)
    assert "pong m4 4.000 ± 0.000 (2) 0.700" in " ".join(str(report).split())


def test_the_figure_shows_the_reported_numbers(runs):
    report = make_report(runs, last=10)
    breakout, pong, iqm, _, _, _, profile = report.plot().axes
    assert (breakout.get_title(), pong.get_title()) == ("breakout", "pong")
    assert breakout.lines[-1].get_ydata()[-1] == pytest.approx(40)
    for bar, estimates in zip(iqm.patches, report.aggregates.values(), strict=True):
        assert (bar.get_x(), bar.get_x() + bar.get_width()) == pytest.approx(estimates["iqm"][1:])
    thresholds, shares = profile.lines[1].get_data()
    assert shares[thresholds.searchsorted(1)] == 3 / 6  # ppo beats the human in three runs of six.


def test_a_long_latex_table_can_break_across_pages(tmp_path):
    for task in range(45):
        write_run(tmp_path / f"runs/a/Task{task}-v0/0", [1], f"Task{task}-v0")
    make_report(tmp_path / "runs", last=1).save(tmp_path / "a.tex")
    _, *tabulars = (tmp_path / "a.tex").read_text(encoding="utf-8").split(r"\begin{tabular}")
    assert [(tabular.count(" Task "), tabular.count("-v0 ")) for tabular in tabulars] == [(1, 40), (1, 5)]


def test_a_score_that_rounds_to_zero_has_no_sign(tmp_path):
    assert "-0.000" not in str(make_report(write_tree(tmp_path, {"a/Pong": [-20.701, -20.702]}), last=10))
