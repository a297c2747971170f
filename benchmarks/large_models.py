"""The cost and the effect of a repair on pretrained models, with a planted bias. Needs `transformers` and `timm`."""

import argparse
import random
import time

import torch
from torch import nn

import lightning_neufair as nf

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
    import timm

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=1).eval()
    with torch.no_grad():
        parts = [
            (model.forward_head(model.forward_features(x), pre_logits=True), y) for x, y, _ in pictures(1500, 0, 0.6)
        ]
    train_head(model.fc, *map(torch.cat, zip(*parts, strict=True)), lr=0.01)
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
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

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


@torch.no_grad()
def measure(model, batches, step):
    gap, start = nf.FairnessGap(scores="logits"), time.perf_counter()
    for batch in batches:
        scores, labels, groups = step(model, batch) if step else (model(batch[0]), *batch[1:])
        groups = torch.tensor([each == "he" for each in groups]) if step else groups
        gap.update(getattr(scores, "logits", scores), labels, groups)
    return float(gap.compute()), float(score(gap.counts, F1)), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet", "distilbert"])
    torch.manual_seed(0)
    model, data, holdout, step = {"resnet": resnet, "distilbert": distilbert}[parser.parse_args().model]()
    gap, f1, one_pass = measure(model, holdout, step)
    result = nf.repair_model(model, data, step)
    new_gap, new_f1, another_pass = measure(model, holdout, step)
    passes = result.seconds / min(one_pass, another_pass)
    print(f"Searched {list(result.mask.scales)}: {result.seconds:.1f} s, or {passes:.1f} plain passes.")
    print(f"Held-out gap {100 * gap:.1f} to {100 * new_gap:.1f} points; F1 {f1:.3f} to {new_f1:.3f}.")


if __name__ == "__main__":
    main()
