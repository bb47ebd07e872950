"""Each test runs a child pytest in a network namespace, which is the only place where Ray starts."""

import secrets
import subprocess

import pytest

from tests.ray.namespace import run_pytest

pytestmark = pytest.mark.timeout(1800)

FEATURES = "tests/ray/inside_features.py"


def test_features_and_equality_with_gymnasium():
    equality = "tests/vec/test_equals_sync.py::test_every_space_nested"
    run_pytest("-p", "tests.ray.one_cluster", FEATURES, equality, ENVKIT_TEST_BACKEND="ray")


@pytest.mark.slow
def test_the_contract_of_every_back_end():
    tests = ["tests/vec", "tests/make", "tests/multi"]
    run_pytest("-p", "tests.ray.one_cluster", *tests, ENVKIT_TEST_BACKEND="ray")


@pytest.mark.slow
def test_under_tls(tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    names = "subjectAltName=DNS:localhost,IP:127.0.0.1,IP:127.0.1.1"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost", "-addext", names]
    subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = {"RAY_TLS_SERVER_KEY": key, "RAY_TLS_SERVER_CERT": certificate, "RAY_TLS_CA_CERT": certificate}
    tests = [FEATURES, "-k", "pool or timeout"]
    run_pytest("-p", "tests.ray.one_cluster", *tests, ENVKIT_TEST_BACKEND="ray", RAY_USE_TLS="1", **files)


def test_a_local_cluster():
    run_pytest("tests/ray/inside_local.py")


@pytest.mark.slow
def test_two_nodes():
    run_pytest("-x", "tests/ray/inside_two_nodes.py", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
