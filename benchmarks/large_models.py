"""The cost and the effect of a repair on pretrained models, with a planted bias."""

import argparse
import random
import time

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForImageClassification, AutoModelForSequenceClassification, AutoTokenizer

import lightning_neufair as nf

from common import markdown, quiet
from speed import simulated

ROWS, BATCH = 2000, 50


def pictures(rows, seed, skew, size=96):
    """Noisy gratings. The label is their direction, and the group is their tint. `skew` ties the two together."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(rows // BATCH):
        labels = torch.randint(2, (BATCH,), generator=generator)
        groups = torch.bernoulli(0.5 + skew * (labels - 0.5), generator=generator).long()
        angles = (torch.pi / 4 + 0.5 * (labels - 0.5 + 0.45 * torch.randn(BATCH, generator=generator)))[:, None, None]
        axis = torch.linspace(0, 40, size)
        images = torch.sin(axis * angles.cos() + axis[:, None] * angles.sin())[:, None]
        images = images + 0.3 * torch.randn(BATCH, 3, size, size, generator=generator)
        images[:, 0] += groups[:, None, None] - 0.5
        yield images, labels, groups


def resnet():
    head = {"num_labels": 1, "ignore_mismatched_sizes": True}
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18", **head).eval()
    with torch.no_grad():
        parts = [(model.resnet(x).pooler_output, y) for x, y, _ in pictures(1500, 0, 0.6)]
    train_head(model.classifier, *map(torch.cat, zip(*parts, strict=True)), lr=0.01)
    return model, list(pictures(ROWS, 1, 0)), list(pictures(ROWS, 2, 0)), None


def reviews(tokenizer, rows, seed, skew):
    """Three remarks, each agreeing with the label three times in four. The group is the reviewer's pronoun."""
    rng = random.Random(seed)
    words = [
        ["dull", "weak", "slow", "messy", "flat", "tired", "bland"],
        ["great", "warm", "clever", "fresh", "moving", "sharp", "lovely"],
    ]
    for _ in range(rows // BATCH):
        labels = [rng.randrange(2) for _ in range(BATCH)]
        groups = [["she", "he"][rng.random() < 0.5 + skew * (label - 0.5)] for label in labels]
        texts = [
            "{} found the plot {}, the cast {} and the music {}".format(
                group, *(rng.choice(words[label if rng.random() < 0.75 else 1 - label]) for _ in range(3))
            )
            for label, group in zip(labels, groups, strict=True)
        ]
        yield {
            "tokens": tokenizer(texts, padding=True, return_tensors="pt"),
            "labels": torch.tensor(labels),
            "groups": groups,
        }


def distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForSequenceClassification.from_pretrained(name).eval(),
    )
    with torch.no_grad():
        parts = [
            (model.distilbert(**batch["tokens"])[0][:, 0], batch["labels"])
            for batch in reviews(tokenizer, 1500, 0, 0.6)
        ]
    train_head(
        nn.Sequential(model.pre_classifier, nn.ReLU(), model.classifier),
        *map(torch.cat, zip(*parts, strict=True)),
        lr=0.001,
    )

    def step(model, batch):
        return model(**batch["tokens"]), batch["labels"], batch["groups"]

    return model, list(reviews(tokenizer, ROWS, 1, 0)), list(reviews(tokenizer, ROWS, 2, 0)), step


def train_head(head, features, labels, lr):
    optimizer = torch.optim.Adam(head.parameters(), lr)
    for _ in range(200):
        scores = head(features)
        logits = scores[:, -1] - (scores[:, 0] if scores.shape[1] == 2 else 0)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, labels.float()).backward()
        optimizer.step()


class FeatureTransformer(nn.Module):
    """An FT-Transformer: a token for each of 14 columns, and a class token that the head reads."""

    def __init__(self, columns=14, width=32):
        super().__init__()
        self.slopes, self.offsets = (nn.Parameter(0.2 * torch.randn(columns + 1, width)) for _ in range(2))
        layer = nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, inputs):
        tokens = nn.functional.pad(inputs, (1, 0))[..., None] * self.slopes + self.offsets
        return self.head(self.encoder(tokens)[:, 0])


def ft_transformer():
    def table(seeds):
        return [(x[:, [*range(13), -1]], *rest) for x, *rest in (simulated(250, seed) for seed in seeds)]

    model = FeatureTransformer()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for inputs, labels, _ in table(range(1000, 1150)):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(inputs).flatten(), labels.float()).backward()
        optimizer.step()
    return model.eval(), table(range(40)), table(range(40, 120)), None


@torch.no_grad()
def measure(model, batches, step):
    start = time.perf_counter()
    scores, labels, groups = zip(
        *(step(model, batch) if step else (model(batch[0]), *batch[1:]) for batch in batches), strict=True
    )
    seconds, scores = time.perf_counter() - start, [getattr(each, "logits", each) for each in scores]
    found = nf.audit(torch.cat(scores), torch.cat(labels), np.concatenate(groups), scores="logits")
    return found.metrics, seconds / found.rows.rows


def main():
    models = {"resnet": resnet, "distilbert": distilbert, "ft_transformer": ft_transformer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=models, default=list(models))
    quiet()
    lines = []
    for name in parser.parse_args().only:
        torch.manual_seed(0)
        model, data, holdout, step = models[name]()
        before, a_row = measure(model, holdout, step)
        result = nf.repair_model(model, data, step)
        after, again = measure(model, holdout, step)
        passes = result.seconds / (min(a_row, again) * result.searched.rows)
        figures = f"{100 * before.gap:.1f} to {100 * after.gap:.1f}", f"{before.f1:.3f} to {after.f1:.3f}"
        lines.append([name, f"{result.searched.rows:,}", f"{result.seconds:.1f}", f"{passes:.1f}", *figures])
    print(markdown(lines, ["", "Rows", "Seconds", "Plain passes", "Held-out gap", "F1"]))


if __name__ == "__main__":
    main()
