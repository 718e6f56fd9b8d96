import signal

import pytest

from mpifgm.runtime import signals


@pytest.fixture(autouse=True)
def _no_signal_is_left_over():
    handlers = {number: signal.getsignal(number) for number in signals.STOPPING}
    yield
    signals.received = None
    signals.restore(handlers)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"
