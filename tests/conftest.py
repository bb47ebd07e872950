import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

# One thread a process keeps results reproducible, and test processes out of each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The Ray tests set this to run every test that takes a back end again, inside their network namespace.
ONLY_BACKEND = os.environ.get("ENVKIT_TEST_BACKEND")


@pytest.fixture(params=[ONLY_BACKEND] if ONLY_BACKEND else ["dummy", "subproc", "mixed"])
def backend(request):
    return request.param


@pytest.fixture(params=[ONLY_BACKEND or "subproc"])
def isolated(request):
    """A back end that runs no env in the caller."""
    return request.param


@pytest.fixture(scope="session")
def compiler():
    if not shutil.which("cc") and os.environ.get("CI") != "true":
        pytest.skip("the optional kernel needs a C compiler")


def pytest_collection_modifyitems(config, items):
    if ONLY_BACKEND:
        others = [item for item in items if not {"backend", "isolated"} & set(item.fixturenames)]
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]
