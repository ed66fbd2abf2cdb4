"""Must work, or stop at the line: main() registers a spaCy extension that __getitem__ reads."""

import spacy
from spacy.tokens import Doc

from safeloader import DataLoader, PicklabilityError


class Captions:
    def __init__(self):
        self.nlp = spacy.blank("en")

    def __len__(self):
        return 2

    def __getitem__(self, i):
        doc = self.nlp("a heron " * (i + 1))
        return len(doc) * (doc._.weight if Doc.has_extension("weight") else 1)


if __name__ == "__main__":
    Doc.set_extension("weight", default=10)
    try:
        got = next(iter(DataLoader(Captions(), batch_size=2, num_workers=1))).tolist()
    except PicklabilityError as error:
        assert "set_extension" in str(error), error
    else:
        assert got == [20, 40], got
    print("OK")
