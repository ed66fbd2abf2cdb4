# expect-error: label_db | Connection
"""Must explain: a live sqlite connection sits inside a Subset of a ConcatDataset.
The script has no __main__ guard."""

import os
import sqlite3
import tempfile

from torch.utils.data import ConcatDataset, Subset

from safeloader import DataLoader


class Labels:
    def __init__(self, path):
        self.label_db = sqlite3.connect(path)  # culprit
        self.label_db.execute("create temp table seen (id integer)")

    def __len__(self):
        return 4

    def __getitem__(self, i):
        return self.label_db.execute("select ? * 2", (i,)).fetchone()[0]


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tmp:
    everything = ConcatDataset([[7, 8], Labels(os.path.join(tmp, "labels.db"))])
    for batch in DataLoader(Subset(everything, [0, 2, 3, 4]), batch_size=2, num_workers=2):
        print(batch.tolist())
