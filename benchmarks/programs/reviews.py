"""Fine-tunes the head of DistilBERT with the Trainer: `python reviews.py [START_METHOD]`.

It knows nothing of safeloader. The reviews are made from templates, and tokenised as they are read.
The last line that it prints is the training loss.
"""

import itertools
import sys
import tempfile

import torch
import transformers

MODEL = "distilbert/distilbert-base-uncased"
THINGS = ("film", "plot", "acting", "music", "ending", "script", "cast", "pace")
DEGREES = ("quite", "simply")
OPINIONS = ("dull", "great", "awful", "moving", "tedious", "superb", "clumsy", "charming")


class Reviews(torch.utils.data.Dataset):
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.words = list(itertools.product(THINGS, DEGREES, OPINIONS))

    def __len__(self):
        return len(self.words)

    def __getitem__(self, index):
        tokens = self.tokenizer("I thought that the {} was {} {}.".format(*self.words[index]))
        return {**tokens, "label": index % 2}


def main(start_method=None):
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    model.base_model.requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=2,
            per_device_train_batch_size=16,
            learning_rate=1e-3,
            dataloader_num_workers=2,
            dataloader_multiprocessing_context=start_method,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorWithPadding(tokenizer)
        trainer = transformers.Trainer(model, arguments, collator, Reviews(tokenizer))
        print(trainer.train().training_loss)


if __name__ == "__main__":
    main(*sys.argv[1:])
