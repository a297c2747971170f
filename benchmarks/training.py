"""The default recipe's test F1 over five seeds, against the paper's Table 3."""

import time

import numpy as np

from lightning_neufair.tabular.splitting import TEST

from common import figures_of, markdown, mean, prepare, rows_of, train

PAPER_F1 = {"adult": 0.667, "bank": 0.553, "compas_paper": 0.967, "default": 0.530, "meps": 0.533}


def main():
    lines = []
    for name, paper in PAPER_F1.items():
        scores, seconds = [], []
        for seed in range(5):
            options, dataset = prepare([f"dataset={name}"], seed)
            start = time.perf_counter()
            model, test = train(options, dataset), rows_of(dataset, TEST)
            seconds.append(time.perf_counter() - start)
            scores.append(figures_of(model(test[0]) > 0, test, dataset).f1)
        lines.append([name, mean(scores, 3), f"{paper:.3f}", f"{np.median(seconds):.0f}"])
    print(markdown(lines, ["", "Test F1", "The paper's", "Seconds"]))


if __name__ == "__main__":
    main()
