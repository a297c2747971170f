"""How often harmless posts about five communities are flagged, before and after a repair. It prints no post.

HateXplain is by Mathew and others (MIT licence), and was labelled by their crowd workers.
"""

import argparse
import copy
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import nn

import lightning_neufair as nf
from lightning_neufair.search.gradient import budget

from common import markdown, quiet
from peers import oxonfair_margins
from posts import COMMUNITIES, FOLDS, Posts

DEEPER = {"feed-forward units": ["block.output.dense", "classifier"]}
DEEPER["heads and feed-forward units"] = ["block.attention.output.dense", *DEEPER["feed-forward units"]]


class Top(nn.Module):
    """The model from its last attention on, for the class token. It spares each method the passes through the rest."""

    def __init__(self, model):
        super().__init__()
        self.block, self.pooler, self.classifier = model.bert.encoder.layer[-1], model.bert.pooler, model.classifier
        self.heads = model.config.num_attention_heads

    def hidden(self, inputs):
        values, stream = inputs[:, :1].unflatten(2, (self.heads, -1)).transpose(1, 2), inputs[:, 1:]
        # Attending to one position changes nothing, and shows the repair where the heads are.
        attended = nn.functional.scaled_dot_product_attention(values, values, values).transpose(1, 2).flatten(2)
        return self.pooler(self.block.feed_forward_chunk(self.block.attention.output(attended, stream)))

    def forward(self, inputs):
        return self.classifier(self.hidden(inputs))


@torch.no_grad()
def encoded(posts, model, rows):
    """(inputs of `Top`, labels, communities) of these rows."""
    seen, batches = [], posts.batches(rows)

    def keep(_, arguments):
        seen.append(torch.stack([each[:, 0].float() for each in arguments], dim=1))

    projection = model.bert.encoder.layer[-1].attention.output
    with projection.register_forward_pre_hook(keep), torch.autocast("cpu", torch.bfloat16):
        for batch in batches:
            model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
    columns = {name: torch.cat([batch[name] for batch in batches]) for name in ("labels", *COMMUNITIES)}
    return torch.cat(seen), columns.pop("labels"), columns


def fold_of(posts, fold, cache):
    model, path = posts.classifier(fold, cache), Path(cache, f"{posts.classes}-classes-fold-{fold}.pt")
    if not path.exists():
        torch.save([encoded(posts, model, rows) for rows in posts.split(fold)[1:]], path)
    return Top(model).eval(), *torch.load(path, weights_only=True)


def repaired(top, fitting, test, community=None, **options):
    groups = fitting[2] if community is None else fitting[2][community]
    nf.repair_model(top := copy.deepcopy(top), [(*fitting[:2], groups)], **options)
    return top(test[0]).detach()


@torch.no_grad()
def oxonfair(top, fitting, test, community):
    margins = [top(rows[0]).diff()[:, 0] for rows in (fitting, test)]
    hidden = [top.hidden(rows[0]) for rows in (fitting, test)]
    decided = oxonfair_margins(margins, hidden, fitting[1], fitting[2][community].long(), "false_positive_rate")
    return torch.tensor(np.stack([1 - decided, decided], axis=1)).float()


def measure(posts, cache, metric, methods):
    """Every post is tested once, by a model that was neither trained nor repaired on it."""
    outputs, seconds, tests = defaultdict(list), defaultdict(float), []
    for fold in range(FOLDS):
        top, fitting, test = fold_of(posts, fold, cache)
        tests.append(test)
        for name, method in {"unrepaired": lambda top, _, test: top(test[0]).detach(), **methods}.items():
            start = time.perf_counter()
            outputs[name].append(method(top, fitting, test))
            seconds[name] += (time.perf_counter() - start) / FOLDS
    labels = torch.cat([test[1] for test in tests])
    groups = {name: torch.cat([test[2][name] for test in tests]) for name in COMMUNITIES}
    original, lines = torch.cat(outputs["unrepaired"]).argmax(dim=1), []
    for name, parts in outputs.items():
        logits, is_scored = torch.cat(parts), "OxonFair" not in name
        found = nf.audit(logits, labels, groups, scores="logits", metric=metric)
        figures, changed = found.metrics, (logits.argmax(dim=1) != original).float().mean()
        points = [found.gap, found.noise_floor, *figures.attribute_gaps.values()]
        scores = [figures.f1, figures.accuracy, *((figures.auc, figures.calibration_error) if is_scored else ())]
        cells = [f"{100 * each:.1f}" for each in points] + [f"{each:.3f}" for each in scores] + [""] * (4 - len(scores))
        lines.append([name, *cells, f"{changed:.1%}", f"{seconds[name]:.1f}"])
    headers = ["", "Gap", "Noise floor", *COMMUNITIES, "F1", "Accuracy", "AUC", "Calibration", "Changed", "Seconds"]
    print(f"\n{posts.classes} classes, {metric}\n\n{markdown(lines, headers)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="A Parquet file with text, label, race, religion, gender and orientation.")
    parser.add_argument("--cache", default="runs/hatexplain", help="For the ten fine-tuned models.")
    parser.add_argument("--layers", action="store_true", help="Also search the last block, beyond the head.")
    options = parser.parse_args()
    quiet()
    budget.LEAST_WORK = 1e12  # A quarter of what passes through the whole encoder would earn. The head needs less.

    def method(**settings):
        return lambda *given: repaired(*given, **settings)

    for classes, metric in ((2, "false_positive_rate"), (3, "equalized_odds")):
        methods = {"guided": method(metric=metric), "tune": method(metric=metric, search=nf.WeightTuning())}
        if classes == 2:
            methods["guided, African alone"] = method(metric=metric, community="African")
            methods["OxonFair, African alone"] = lambda *given: oxonfair(*given, "African")
            for name, layers in DEEPER.items() if options.layers else ():
                methods[f"guided, with {name}"] = method(metric=metric, layers=layers)
        measure(Posts(options.path, classes), options.cache, metric, methods)


if __name__ == "__main__":
    main()
