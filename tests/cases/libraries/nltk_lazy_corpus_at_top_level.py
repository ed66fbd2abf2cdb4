"""Must work: __getitem__ reads an nltk corpus that is imported at the top level and loads itself on first use."""

import tempfile
from pathlib import Path

import nltk
from nltk.corpus import stopwords
from nltk.tokenize import RegexpTokenizer

from safeloader import DataLoader

TOKENIZER = RegexpTokenizer(r"\w+")


class Captions:
    texts = ["the heron and the pike", "a pike", "the the"]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, i):
        return sum(
            word not in stopwords.words("english") for word in TOKENIZER.tokenize(self.texts[i])
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tmp:
        corpus = Path(tmp, "corpora", "stopwords")
        corpus.mkdir(parents=True)
        (corpus / "english").write_text("the\nand\na\n")
        nltk.data.path.insert(0, tmp)
        dataset = Captions()
        for when in ("before the corpus is loaded", "after"):
            got = next(iter(DataLoader(dataset, batch_size=3, num_workers=1))).tolist()
            assert got == [2, 1, 0], (when, got)
            assert dataset[0] == 2
    print("OK")
