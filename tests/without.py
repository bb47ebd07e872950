"""A pytest plugin for small environments: `-p tests.without --without torch,ray` skips what needs those modules.

Any other module that is missing still fails.
"""

import re

import pytest

# Python's message or envkit's, in a line of the error. It may have come from a worker.
MISSING = re.compile(r"^E .*(?:No module named '|This needs )([\w.]+)", re.MULTILINE)


def pytest_addoption(parser):
    parser.addoption("--without", default="", help="modules that are left out on purpose, separated by commas")
    parser.addoption("--backend", help="run the tests that take every back end on this one alone, to save time")


def skip_if_left_out(report, node):
    left_out = set(node.config.getoption("without").split(","))
    if report.failed and (needed := left_out.intersection(MISSING.findall(str(report.longrepr)))):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {min(needed)}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_left_out((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_left_out((yield), collector)


def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("backend"):
        params = {item: item.callspec.params if hasattr(item, "callspec") else {} for item in items}
        config.hook.pytest_deselected(items=[item for item in items if params[item].get("backend", wanted) != wanted])
        items[:] = [item for item in items if params[item].get("backend", wanted) == wanted]
