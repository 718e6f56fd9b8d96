import gc
import os
import signal

import pytest

from mpifgm.runtime import signals
from mpifgm.runtime.site.runner import SiteRunner

# For the processes that tests start: glibc would hand large blocks back to the kernel, and fault them in again.
os.environ |= {"MALLOC_TRIM_THRESHOLD_": "1000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}


@pytest.fixture(scope="session", autouse=True)
def _a_cache_of_our_own(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects would be walked again and again


@pytest.fixture(autouse=True)
def _no_signal_is_left_over():
    handlers = {number: signal.getsignal(number) for number in signals.STOPPING}
    yield
    signals.received = None
    signals.restore(handlers)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def runners(monkeypatch):
    """Each simulated site's `SiteRunner`, by its number, once it has begun."""
    sites, begin = {}, SiteRunner.begin

    def noted(runner, **how):
        sites[runner.node.rank] = runner
        begin(runner, **how)

    monkeypatch.setattr(SiteRunner, "begin", noted)
    return sites
