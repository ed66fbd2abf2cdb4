"""Runs programs offline, on one process or on two ranks that talk over loopback."""

import os
import sys
from pathlib import Path

from programs import assert_ok, python, write

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO_RANKS = (
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
)


def environment(folder):
    return {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HOME": str(folder / "hf"),
        "HF_HUB_OFFLINE": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")])),
    }


def launch(folder, source, *launcher):
    """Run `source` as a script that can import the examples. It must end by printing OK."""
    script = write(folder / "program.py", source)
    return assert_ok(python(*launcher, script, cwd=folder, env=environment(folder)))


RUN = ("-m", "safeloader", "run")
# For programs under `safeloader run`, as compare.py. It spares a second import of each library.
COMPARE = """
    import os
    from safeloader._loader import interception

    def worker():
        '''In a sample: this process's id, which is negative unless it is one of safeloader's.'''
        return os.getpid() * (1 if "VECLIB_MAXIMUM_THREADS" in os.environ else -1)

    def as_under_fork(job, workers=1):
        '''Run `job`, which gives results and `worker()`s, with torch's engine and with ours.'''
        with interception.suspended():
            expected, forked = job()
        results, spawned = job()
        assert results and results == expected, (results, expected)
        assert max(forked) < 0 < min(spawned), (forked, spawned)
        assert len(set(spawned)) == workers, f"workers were started again: {spawned}"
        return results
"""
