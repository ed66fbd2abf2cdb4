"""Objects of a library's that cannot be pickled, so that a worker uses its own."""

import mixer

MUTED, PLAYED, LOADED = mixer.Deck(), mixer.Deck(), mixer.Deck()
