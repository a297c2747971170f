"""The same repairs on the CPU and on a GPU. Needs CUDA, and `torchvision` for the ResNet."""

import copy
import time

import torch
from torch import nn
from torchvision.models import resnet50

import lightning_neufair as nf

from common import markdown, quiet
from large_models import pictures, train_head
from speed import perceptron, simulated


def resnet():
    """A ResNet-50 with random filters and a trained head, which costs what a pretrained one does."""
    model = resnet50(num_classes=1).cuda()
    head, model.fc = model.fc, nn.Identity()
    with torch.no_grad():
        for images, _, _ in pictures(1500, 0, 0.6):
            model(images.cuda())  # Sets the batch norms' statistics.
        parts = [(model.eval()(images.cuda()), labels.cuda()) for images, labels, _ in pictures(1500, 0, 0.6)]
    train_head(head, *map(torch.cat, zip(*parts, strict=True)), lr=0.01)
    model.fc = head
    return model


def seconds(model, data, search, device):
    start = time.perf_counter()
    result = nf.repair_model(copy.deepcopy(model).to(device), data, search=search)
    return f"{time.perf_counter() - start:.1f}" + " (left alone)" * (not result.repaired)


def main():
    quiet()
    torch.manual_seed(0)
    small, large = ([simulated(1000, seed) for seed in range(batches)] for batches in (10, 1000))
    narrow, wide, guided = perceptron(32), perceptron(128), nf.GuidedAnnealing(guard=False)
    annealing = nf.SimulatedAnnealing(steps=10_000)
    jobs = {
        "`guided`, 10,000 rows, 384 units": (wide, small, guided),
        "`guided`, a million rows, 384 units": (wide, large, guided),
        "`guided`, ResNet-50, 2,000 images": (resnet(), list(pictures(2000, 1, 0)), guided),
        "`sa`, 10,000 steps, 10,000 rows, 96 units": (narrow, small, annealing),
        "`sa`, 10,000 steps, 10,000 rows, 384 units": (wide, small, annealing),
    }
    for device in ("cpu", "cuda"):  # Warms up.
        for search in (nf.GuidedAnnealing(steps=20), nf.SimulatedAnnealing(steps=200)):
            seconds(wide, small, search, device), seconds(narrow, small, search, device)
    lines = [[name, *(seconds(*job, device) for device in ("cpu", "cuda"))] for name, job in jobs.items()]
    print(markdown(lines, ["Seconds", f"{torch.get_num_threads()} CPU threads", torch.cuda.get_device_name()]))


if __name__ == "__main__":
    main()
