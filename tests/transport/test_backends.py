"""Whole epochs with each back end, under the rules of the system that it stands for."""

import os
import sys

import pytest
from programs import run_script, write

# Windows refuses to open a temporary file by name once one of its handles has closed, and macOS
# deletes one that is old. So none may be opened a second time. Nor may another process's /proc.
RULES = """
    import os, re, sys

    def refuse(event, arguments):
        if event == "open" and isinstance(path := arguments[0], str):
            is_ours = os.path.basename(path).startswith("safeloader-") and os.path.exists(path)
            is_closed = os.environ["SAFELOADER_CHANNEL"] != "tcp"
            if is_ours or (is_closed and re.match(r"/proc/\\d+/fd/", path)):
                raise PermissionError(13, "Permission denied", path)

    sys.addaudithook(refuse)
"""
PROGRAM = """
    import os, sys, tempfile, warnings
    import numpy as np, torch, safeloader

    class Rows:
        def __init__(self):
            self.table = np.arange(8 << 16).reshape(8, -1)
            self.names = safeloader.SharedList(str(row) * 200_000 for row in range(8))
            self.epoch = torch.zeros(1, dtype=torch.int64).share_memory_()

        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index.row == 5 and self.epoch == 1 and not os.path.exists("died"):
                open("died", "w").close()
                sys.exit(3)
            return self.table[index.row] + int(self.epoch), int(self.names[index.row][0])

    def indices():
        class Index:  # it reaches a worker after the dataset, in a file of its own
            def __init__(self, row):
                self.row = row

        yield from map(Index, range(8))

    class Sampler:
        def __iter__(self):
            return indices()

    if __name__ == "__main__":
        rows = Rows()
        options = {"num_workers": 1, "pickling": "quiet", "max_restarts": 1}
        loader = safeloader.DataLoader(rows, 2, sampler=Sampler(), **options)
        with warnings.catch_warnings(record=True) as said:
            for epoch in range(3):
                rows.epoch[0] = epoch
                tables, names = map(torch.cat, zip(*loader))
                assert (tables.numpy() == rows.table + epoch).all()
                assert names.tolist() == list(range(8))
                # What has no name is not left behind by a kill.
                left = [name for name in os.listdir(tempfile.gettempdir()) if "safeloader" in name]
                assert sys.platform == "win32" or not left, left
        assert any("in __getitem__" in str(each.message) for each in said), list(map(str, said))
        print("OK")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "channel"), [("", ""), ("files", ""), ("", "tcp")])
def test_epochs_and_a_crash(memory, channel, tmp_path):
    if (memory or channel) and sys.platform != "linux":
        pytest.skip("only Linux has a choice")
    write(tmp_path / "rules" / "sitecustomize.py", RULES)
    (tmp_path / "temp").mkdir()
    search_path = filter(None, [str(tmp_path / "rules"), os.environ.get("PYTHONPATH")])
    env = {
        "SAFELOADER_MEMORY": memory,
        "SAFELOADER_CHANNEL": channel,
        "PYTHONPATH": os.pathsep.join(search_path),
        "TMPDIR": str(tmp_path / "temp"),
    }
    run_script(tmp_path, PROGRAM, env=env)


def test_what_a_worker_needs_before_torch_imports_neither_torch_nor_numpy(tmp_path):
    source = """
        import sys
        from safeloader._transport import backends
        from safeloader._machine import resources
        from safeloader._transport import channel
        from safeloader._transport import forks
        from safeloader._transport import memory

        assert not {"torch", "numpy"} & sys.modules.keys()
        print("OK")
    """
    run_script(tmp_path, source)
