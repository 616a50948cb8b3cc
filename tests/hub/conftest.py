import sys
import threading
from contextlib import closing

import pytest

from tests.hub.processes import Process, environment
from tests.hub.server import Hub


@pytest.fixture(scope="package")
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="package")
def start_bare(tmp_path_factory, hub):
    python = environment(tmp_path_factory.mktemp("environment"), ["torch", "transformers"])
    return lambda: closing(Process([python, "-I"], tmp_path_factory.mktemp("home"), hub))


@pytest.fixture(scope="package")
def bare(start_bare):
    """A process that has only torch and transformers."""
    with start_bare() as process:
        yield process


@pytest.fixture(scope="package")
def second_bare(start_bare):
    with start_bare() as process:
        yield process


@pytest.fixture(scope="package")
def full(tmp_path_factory, hub):
    """A process with this environment's packages, whose Hub is the loopback one."""
    with closing(Process([sys.executable], tmp_path_factory.mktemp("home"), hub)) as process:
        process.run("import fewkeys")
        yield process
