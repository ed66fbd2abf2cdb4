"""Must resume at the next batch, as the manual says: Lightning reads one batch ahead from a loader with no
length, so the state in its checkpoint counts a batch that was never trained on."""

import tempfile

import lightning
import torch

import safeloader


class Stream(torch.utils.data.IterableDataset):
    at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]

    def __iter__(self):
        while self.at < 10:
            self.at += 1
            yield self.at - 1


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def training_step(self, batch, number):
        self.seen += batch.tolist()
        return 2 * self.weight

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, checkpoint=None, **limits):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "step", every_n_train_steps=4)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer, model = (
        lightning.Trainer(accelerator="cpu", callbacks=[saver], **quiet, **limits),
        Model(),
    )
    trainer.fit(model, safeloader.DataLoader(Stream()), ckpt_path=checkpoint)
    return model.seen


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        seen = fit(folder, max_steps=4) + fit(folder, folder + "/step.ckpt", max_epochs=1)
    assert seen == list(range(10)), f"the model saw {seen}"
    print("OK")
