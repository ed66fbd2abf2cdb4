"""`cache.pop(key, None)` must not raise KeyError, even if the cache is full or the key has just gone."""

import safeloader

cache = safeloader.SharedCache(1000)
cache["small"] = 1
if "large" not in cache:
    cache["large"] = bytes(5000)  # it does not fit
del cache["small"]
cache.pop("large", None)
print("OK")
