"""The usual calls of a script with transformers, Lightning and timm give no warning."""

import warnings

import lightning
import numpy as np
import timm
import timm.optim
import timm.utils
import tokenizers
import torch
import transformers
from PIL import Image
from timm.data import create_transform
from tqdm import tqdm

import safeloader


class Pairs(torch.utils.data.Dataset):
    def __init__(self, tokenizer, transform):
        self.tokenizer, self.transform = tokenizer, transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        image = Image.fromarray(np.full((20, 20, 3), index, np.uint8))
        return self.transform(image), self.tokenizer("a cat", return_tensors="pt")["input_ids"]


class Data(lightning.LightningDataModule):
    def setup(self, stage):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, unk_token="?"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        tokenizer.add_special_tokens({"pad_token": "?"})
        self.pairs = Pairs(tokenizer, create_transform(16, is_training=True))

    def train_dataloader(self):
        return safeloader.DataLoader(self.pairs, batch_size=2, num_workers=1)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = timm.create_model("tiny_net")

    def training_step(self, batch):
        return self.net(batch[0]).sum()

    def configure_optimizers(self):
        return timm.optim.create_optimizer_v2(self.net, "sgd", lr=0.1)


@timm.models.register_model
def tiny_net(**options):
    return torch.nn.Conv2d(3, 1, 1)


transformers.set_seed(0)
lightning.seed_everything(0, workers=True)
timm.utils.random_seed(0)
timm.utils.setup_default_logging()
timm.layers.set_fast_norm()
transformers.logging.set_verbosity_error()
transformers.utils.logging.enable_default_handler()
transformers.utils.logging.enable_explicit_format()
transformers.utils.logging.disable_progress_bar()
transformers.utils.check_min_version("4.0")
transformers.AutoConfig.register(
    "tiny", type("Tiny", (transformers.PretrainedConfig,), {"model_type": "tiny"})
)
torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
tqdm.write("starting")

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    trainer = lightning.Trainer(
        max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False
    )
    trainer.fit(Model(), datamodule=Data())
assert trainer.global_step == 4
said = [str(each.message) for each in caught if each.category is safeloader.SafeLoaderWarning]
assert said == [], said
print("\nOK")
