"""HateXplain's posts, and a small encoder fine-tuned on some folds of them. Nothing here prints a post."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
COMMUNITIES = {"African": "race", "Islam": "religion", "Jewish": "religion", "Homosexual": "orientation"}
COMMUNITIES |= {"Women": "gender"}
FOLDS, EPOCHS, BATCH, MOST_TOKENS = 5, 2, 32, 64


class Posts:
    """With two classes, a post is harmless (0) or not. With three, it is normal, offensive or hate speech."""

    def __init__(self, path, classes):
        table = pd.read_parquet(path)
        self.classes, self.tokenizer = classes, AutoTokenizer.from_pretrained(ENCODER)
        self.tokens = self.tokenizer(table.text.tolist(), truncation=True, max_length=MOST_TOKENS)["input_ids"]
        self.labels = table.label.map({"normal": 0, "offensive": 1, "hatespeech": classes - 1}).to_numpy()
        self.about = {name: (table[column] == name).to_numpy() for name, column in COMMUNITIES.items()}
        self.folds = np.random.default_rng(0).permutation(len(table)) % FOLDS

    def split(self, fold):
        """The rows to train on, to repair on and to test on: two folds, two more, and this one."""
        place = (self.folds - fold) % FOLDS
        return [np.flatnonzero(np.isin(place, each)) for each in ([1, 2], [3, 4], [0])]

    def batches(self, rows):
        """Posts of a like length share a batch, so that little is padding."""
        rows = rows[np.argsort([len(self.tokens[row]) for row in rows], kind="stable")]
        return [
            {
                **self.tokenizer.pad({"input_ids": [self.tokens[row] for row in part]}, return_tensors="pt"),
                "labels": torch.tensor(self.labels[part]),
                **{name: torch.tensor(column[part]) for name, column in self.about.items()},
            }
            for part in np.array_split(rows, len(rows) // BATCH)
        ]

    def classifier(self, fold, cache):
        """Train it, unless the folder `cache` has it from an earlier run."""
        folder = Path(cache, f"{self.classes}-classes-fold-{fold}")
        if not (folder / "model.safetensors").exists():
            self._trained(fold).save_pretrained(folder)
        return AutoModelForSequenceClassification.from_pretrained(folder).eval()

    def _trained(self, fold):
        torch.manual_seed(fold)
        model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=self.classes).train()
        batches = self.batches(self.split(fold)[0])
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(batches))
        for index in torch.cat([torch.randperm(len(batches)) for _ in range(EPOCHS)]):
            optimizer.zero_grad()
            model(**{key: value for key, value in batches[index].items() if key not in COMMUNITIES}).loss.backward()
            optimizer.step()
            schedule.step()
        return model
