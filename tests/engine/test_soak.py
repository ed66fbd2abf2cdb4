"""A long run loses nothing and leaks nothing, even if workers are killed or room is short.

The run is short by default. `SOAK` sets the epochs, the batches of each, and the kills:

    SOAK=200,500,50 python -m pytest -s tests/engine/test_soak.py
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import linux
from programs import assert_ok

PROGRAM = Path(__file__).with_name("soak.py")
EPOCHS, BATCHES, KILLS = map(int, os.environ.get("SOAK", "20,30,3").split(","))
SECONDS = 240 + EPOCHS * BATCHES // 50 + 10 * KILLS

pytestmark = [pytest.mark.slow, linux, pytest.mark.timeout(SECONDS + 10)]


@pytest.fixture(params=["0", "1"], ids=["own imports", "shared imports"])
def soak(request, monkeypatch):
    monkeypatch.setenv("SAFELOADER_SHARE_IMPORTS", request.param)

    def run(name, prefix=()):
        command = [*prefix, sys.executable, PROGRAM, name, *map(str, (EPOCHS, BATCHES, KILLS))]
        done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS)
        print(assert_ok(done).stdout)

    return run


def test_kills_change_no_byte_and_nothing_grows(soak):
    """Two kinds of dataset take turns on the pool's workers, with a new loader for each epoch.

    The run is made twice under one seed, the first time undisturbed. With shared imports, the
    importing process is among those that are killed.
    """
    soak("killed")


def test_large_batches_with_256_descriptors_and_64_mb_of_dev_shm(soak):
    namespace = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    limits = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && ulimit -n 256 && exec "$@"'
    prefix = [*namespace, "sh", "-c", limits, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this system gives a process no /dev/shm of its own")
    soak("cramped", prefix)
