import gc
import signal

import pytest
import toys
from hypothesis import settings

from safeloader._workers.pool import shared_pool

# A shell starts a background job with Ctrl-C ignored, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", params=["default", "files"])
def memory(request):
    """Runs a module with each back end for shared memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAFELOADER_MEMORY", request.param)
        yield request.param


@pytest.fixture
def box():
    return toys.Map()


@pytest.fixture
def stream():
    return toys.Stream()


@pytest.fixture
def stateful_stream():
    return toys.StatefulStream()


@pytest.fixture
def cold():
    """Ends the idle workers, so that the next loader has to start its own."""
    gc.collect()  # an earlier test's loader may still hold workers
    shared_pool().end_idle()
