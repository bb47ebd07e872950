import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
NEEDS_3_11 = pytest.mark.skipif(sys.version_info < (3, 11), reason="Tianshou 2 needs Python 3.11.")


@pytest.mark.parametrize(
    "trainer", ["sb3", "cleanrl", "torchrl", pytest.param("tianshou", marks=NEEDS_3_11), "skrl", "dm_env"]
)
def test_the_example_trains_and_prints_a_score(trainer, monkeypatch, tmp_path, capsys):
    script = str(EXAMPLES / f"with_{trainer}.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, "512"])
    runpy.run_path(script, run_name="__main__")
    assert re.search(r"Score: [\d.]+ \+/- [\d.]+ over 10 episodes", capsys.readouterr().out)
    assert not list(tmp_path.iterdir())
