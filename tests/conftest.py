import gc
import inspect
import signal
import sys

import pytest
import toys
from hypothesis import settings

from safeloader._check import startup
from safeloader._engine.pool import shared_pool

# A shell starts a background job with Ctrl-C ignored, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(
    scope="module", params=["default", "files"] if sys.platform == "linux" else ["default"]
)
def memory(request):
    """Runs a module with each back end for shared memory. Only Linux has a choice."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SAFELOADER_MEMORY", request.param)
        yield request.param


@pytest.fixture(autouse=True)
def unwarned():
    """A process is warned of each lambda only once, and tests share theirs."""
    startup._warned_causes.clear()


@pytest.fixture
def box():
    return toys.Map()


@pytest.fixture
def stream():
    return toys.Stream()


@pytest.fixture
def stateful_stream():
    return toys.StatefulStream()


def forget_loaders():
    """Make the pool forget the loaders of earlier tests, which decide how many workers it keeps."""
    gc.collect()  # such a loader may still hold workers
    pool = shared_pool()
    pool._expected.clear()
    pool._peak = 0


@pytest.fixture(scope="module", autouse=True)
def independent_of_other_modules(request):
    """Runs a module as if it were alone in the process.

    The other test modules would count as the user's program, whose state every epoch sends.
    """
    forget_loaders()
    functions = filter(inspect.isfunction, vars(request.module).values())
    used = {request.module.__name__, *(function.__module__ for function in functions)}
    with pytest.MonkeyPatch.context() as patch:
        for name in sys.modules.keys() - used:
            if name.startswith("test_"):
                patch.delitem(sys.modules, name)
        yield


@pytest.fixture
def cold():
    """Ends the idle workers, so that the next loader has to start its own."""
    forget_loaders()
    shared_pool().end_idle()
