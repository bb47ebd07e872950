"""A pytest plugin that keeps one local cluster up for the whole run."""

import pytest

from envkit.vec.ray.cluster import Cluster
from tests.ray.namespace import refuse_to_run_outside

refuse_to_run_outside()


@pytest.fixture(scope="session", autouse=True)
def one_cluster():
    cluster = Cluster(None)
    yield
    cluster.release()
