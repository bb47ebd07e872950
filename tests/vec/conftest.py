import gc
import sys

import psutil
import pytest

from envkit.vec import Pool, VecEnv
from tests.conftest import ONLY_BACKEND

with_threads = pytest.mark.parametrize(
    "backend", [ONLY_BACKEND] if ONLY_BACKEND else ["dummy", "subproc", "mixed", "thread"]
)


def held():
    """This process's children, descriptors and shared blocks."""
    me = psutil.Process()
    children = {child.pid for child in me.children(recursive=True)}
    if sys.platform != "linux":
        return children
    blocks = [mapping for mapping in me.memory_maps(grouped=False) if "memfd:envkit" in mapping.path]
    return children, me.num_fds(), len(blocks)


@pytest.fixture
def vec():
    """Makes vector envs, or pools if given a `batch_size`. Closing them must raise nothing and leave nothing."""
    gc.collect()
    before, made = held(), []

    def make(env_fns, backend, workers=2, **options):
        made.append((Pool if "batch_size" in options else VecEnv)(env_fns, workers=workers, backend=backend, **options))
        return made[-1]

    yield make
    for envs in made:
        envs.close()
    if not ONLY_BACKEND and held() != before:
        gc.collect()  # A lent batch or a traceback that the test still holds in a cycle keeps the block alive.
        assert held() == before
