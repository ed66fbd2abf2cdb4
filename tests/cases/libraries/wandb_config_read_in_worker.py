"""Must work, or warn naming wandb: __getitem__ reads the configuration of the run that main() started."""

import os
import tempfile
import warnings

os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")

import wandb

from safeloader import DataLoader, SafeLoaderWarning


class Signal:
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return i * (wandb.config["gain"] if wandb.run else 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tmp:
        run = wandb.init(mode="disabled", dir=tmp, config={"gain": 10})
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            got = next(iter(DataLoader(Signal(), batch_size=4, num_workers=1))).tolist()
        run.finish()
    told = any(
        w.category is SafeLoaderWarning and "wandb" in str(w.message).replace(__file__, "")
        for w in seen
    )
    assert got == [0, 10, 20, 30] or told, f"no warning, and got {got}; fork gives [0, 10, 20, 30]"
    print("OK")
