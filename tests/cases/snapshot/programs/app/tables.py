import codecs

import numpy as np

from app import unsendable

FEATURES = np.ones(3_000_000)
ROWS = [1] * 100_000
REGISTERED = []
DATABASE, OTHER = unsendable.connect(), unsendable.connect()
_has_codec = _has_words = False
_words = []


def find_codec(name):
    return codecs.lookup("utf-16") if name == "wide" else None


def encode(text):
    global _has_codec
    if not _has_codec:
        codecs.register(find_codec)
        _has_codec = True
    return text.encode("wide")


def count():
    global _has_words
    if _has_words:
        return len(_words)
    _words.extend("abc")
    _has_words = True
    return len(_words)


NUMBERS = (number for number in range(9))
TRACED = unsendable.connect()
