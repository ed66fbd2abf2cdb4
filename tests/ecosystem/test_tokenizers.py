"""A warm worker keeps a tokenizer, and each epoch still starts with the trainer's."""

import pytest
import toys

tokenizers = pytest.importorskip("tokenizers")


class Words:
    def __init__(self):
        vocabulary = {"?": 0, "a": 1, "b": 2}
        self.tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
        self.tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        self.edit = "pass"

    def __len__(self):
        return 1

    def __getitem__(self, index):
        tokenizer = self.tokenizer
        ids = tokenizer.encode("a b c").ids
        exec(self.edit)
        return ids, id(tokenizer)


def test_a_tokenizer_is_kept_and_follows_changes():
    words = Words()
    loader = toys.loader(words, num_workers=1, batch_size=None, collate_fn=toys.same)

    def epoch(edit="pass"):
        words.edit = edit
        ((ids, address),) = loader
        assert ids == words.tokenizer.encode("a b c").ids
        return address

    calls = "tokenizer.enable_truncation(1)", "tokenizer.enable_padding(length=9)", "pass"
    assert len({*map(epoch, calls)}) == 1
    epoch("tokenizer.add_tokens(['c'])")
    epoch()
    words.tokenizer.add_tokens(["c"])
    epoch()
