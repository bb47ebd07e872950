"""Each test runs a child pytest in a network namespace, which is the only place where Ray starts."""

import secrets

import pytest

from tests.ray.namespace import run_pytest

pytestmark = pytest.mark.timeout(1800)


def test_a_local_cluster():
    run_pytest("tests/ray/inside_local.py")


def test_two_nodes():
    run_pytest("-x", "tests/ray/inside_two_nodes.py", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
