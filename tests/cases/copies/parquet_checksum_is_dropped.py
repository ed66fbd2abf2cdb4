"""Must raise, as fork does: the dataset asks Parquet to verify its pages, and one is damaged. Workers
must not hand out the wrong number."""

import os
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import safeloader


class Rows:
    def __init__(self, path):
        self.file = pq.ParquetFile(path, page_checksum_verification=True)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.file.read().column(0).to_pylist()


def outcome(loader):
    try:
        return f"no error, and the samples {list(loader)}"
    except Exception as error:
        return "refused" if "checksum" in str(error).lower() else str(error)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "rows.parquet")
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(pa.table({"n": [0x41424344]}), path, write_page_checksum=True, **plain)
        with open(path, "r+b") as file:
            file.seek(file.read().index(b"DCBA"))
            file.write(b"E")
        fork = torch.utils.data.DataLoader(
            Rows(path), None, num_workers=1, multiprocessing_context="fork"
        )
        assert outcome(fork) == "refused"
        got = outcome(safeloader.DataLoader(Rows(path), None, num_workers=1))
        assert got == "refused", got
    print("OK")
