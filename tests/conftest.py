import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.contract.runtimes import DEFAULT_RUNTIMES, RUNTIMES, Runtime

DEVICES = DEFAULT_RUNTIMES | {"standin": ["tiled"]}

torch.set_num_threads(1)  # The models are so small that threads only cost time.

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=list(DEVICES), help="where the models run")
    parser.addoption(
        "--runtime", action="append", choices=list(RUNTIMES), help="a back end to test; the default follows --device"
    )


def pytest_configure(config):
    if config.getoption("device") == "standin":
        from tests.placement.stand_in import install  # it leans on torch's private parts

        install()


def pytest_generate_tests(metafunc):
    """Run each test that takes `runtime` once per back end."""
    if "runtime" in metafunc.fixturenames:
        device = metafunc.config.getoption("device")
        names = metafunc.config.getoption("runtime") or DEVICES[device]
        metafunc.parametrize("runtime", [Runtime(*RUNTIMES[name], device) for name in names], ids=names)


def pytest_itemcollected(item):
    """Mixed layer types bring no new kernel, so one CPU back end is enough for the quick tests."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_mixed = "layer_types" in getattr(params.get("case"), "fields", {})
    if is_mixed and "runtime" in params and params["runtime"].backend in ("eager", "llvm"):
        item.add_marker(pytest.mark.outside)


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.getoption("device")
