"""RLlib starts Ray, so its tests run in a child pytest inside a network namespace."""

import pytest

from tests.ray.namespace import run_pytest


@pytest.mark.timeout(900)
def test_rllib():
    run_pytest("tests/adapters/inside_rllib.py")
