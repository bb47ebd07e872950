"""The plugin for small environments skips what needs a module that was left out, and nothing else."""

import os
import re
import subprocess
import sys
from pathlib import Path

CASES = """
import envkit.checks
from envkit.extras import require

def test_an_import():
    import absent

def test_an_extra():
    require("absent", "some")

def test_another_module():
    import misspelt

def test_an_assertion_that_quotes_the_message():
    assert "No module named 'absent'" == ""

def test_an_assertion_after_the_import():
    try:
        import absent
    except ImportError as error:
        raise AssertionError from error

def test_an_import_by_envkit_itself():
    exec(compile("import absent", envkit.checks.__file__, "exec"))
"""


def test_a_real_failure_stays_one(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    (tmp_path / "test_needy.py").write_text("import absent")
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-v", "-p", "tests.without", "--without", "absent"]
    output = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True).stdout
    assert re.findall(r"::(\w+) SKIPPED", output) == ["test_an_import", "test_an_extra"]
    assert "4 failed, 3 skipped in" in output
