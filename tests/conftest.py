import signal

import pytest
import toys
from hypothesis import settings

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


def _shared(kind):
    @pytest.fixture(scope="session")
    def fixture():
        with toys.kept_warm(kind()) as dataset:
            yield dataset

    return fixture


box = _shared(toys.Map)
stream = _shared(toys.Stream)
stateful_stream = _shared(toys.StatefulStream)
