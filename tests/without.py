"""A pytest plugin for small environments: `-p tests.without --without torch,ray` skips what needs those modules.

A test is skipped only if it asked for such a module, itself or through an extra. If envkit imports one unasked, or an
assertion fails, the test fails.
"""

import traceback
from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGE = Path(find_spec("envkit").origin).parent


def pytest_addoption(parser):
    parser.addoption("--without", default="", help="modules that are left out on purpose, separated by commas")
    parser.addoption("--backend", help="run the tests that take every back end on this one alone, to save time")


def asked_for(error):
    """The missing module that an error goes back to, unless it was envkit's own import statement that needed it."""
    while not isinstance(error, ModuleNotFoundError):
        if isinstance(error, AssertionError) or (error := error.__cause__) is None:
            return None
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    ours = [file for file in files if PACKAGE in file.parents]
    is_optional = not ours or ours[-1] != files[-1] or ours[-1].name == "extras.py"
    return error.name if is_optional else None


def skip_if_left_out(report, node, call):
    if report.failed and call.excinfo:
        needed = asked_for(call.excinfo.value)
        if needed in node.config.getoption("without").split(","):
            report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {needed}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return skip_if_left_out((yield), item, call)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return skip_if_left_out(report, collector, report.call)


def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("backend"):
        params = {item: item.callspec.params if hasattr(item, "callspec") else {} for item in items}
        config.hook.pytest_deselected(items=[item for item in items if params[item].get("backend", wanted) != wanted])
        items[:] = [item for item in items if params[item].get("backend", wanted) == wanted]
