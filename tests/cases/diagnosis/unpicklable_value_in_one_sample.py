# expect-error: year_found | Match
"""Must explain: the dataset pickles, but one late sample holds a regex match that cannot
travel back. Start-up cannot see this, so the error is due at that batch."""

import re

from safeloader import DataLoader


class Captions:
    def __init__(self, texts):
        self.texts = texts

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, i):
        text = self.texts[i]
        return {"text": text, "year_found": re.search(r"\d{4}", text)}


if __name__ == "__main__":
    data = Captions(["a barn", "a field", "a pond", "a gate", "a fair in 1952", "a lane"])
    for batch in DataLoader(data, batch_size=2, num_workers=2, collate_fn=list):
        print([sample["text"] for sample in batch], flush=True)
