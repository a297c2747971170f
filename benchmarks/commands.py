"""Wall time and peak memory of each command, from a cold start."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
from tabulate import tabulate  # Not `common`: a child's peak memory starts from this process's.

TABLE = [
    "dataset=table",
    "dataset.path=table.csv",
    "dataset.target=outcome",
    "dataset.positive=yes",
    "dataset.protected=sex",
]


def write_table(path, rows):
    """Fifty columns: 34 numbers, 12 categories, a date, an identifier, the group and the target."""
    numbers = ", ".join(f"round(100 * (random() + random() + random()), 2) AS n{index}" for index in range(1, 34))
    kinds = ", ".join(f"'kind ' || floor(random() * {3 + 4 * index})::INT AS c{index}" for index in range(12))
    duckdb.sql(f"""
        COPY (
            SELECT *, round(100 * random() + 60 * (sex = 'm')::INT, 2) AS n0,
                if(n1 + n2 - n3 + 50 * (sex = 'm')::INT + 200 * random() > 310, 'yes', 'no') AS outcome
            FROM (
                SELECT range AS id, if(random() < 0.5, 'f', 'm') AS sex, {numbers}, {kinds},
                    DATE '2020-01-01' + floor(1500 * random())::INT AS opened
                FROM range({rows})
            )
        ) TO '{path}'
    """)


def timed(folder, name, *arguments):
    start = time.perf_counter()
    process = subprocess.Popen(
        [Path(sys.executable).with_name(f"neufair-{name}"), *arguments], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"neufair-{name} {' '.join(arguments)} failed.")
    return [
        f"neufair-{name} {' '.join(arguments[:2])}",
        f"{time.perf_counter() - start:.1f}",
        f"{usage.ru_maxrss / 2**20:.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="time a generated table of this many rows, and not Bank")
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        if rows:
            write_table(Path(folder, "table.csv"), rows)
            commands = [
                ["train", *TABLE, "hydra.run.dir=run"],
                ["predict", "run=run", "input=table.csv", "output=scored.csv"],
            ]
        else:
            commands = [
                ["train", "--help"],
                ["train", "dataset=bank"],
                ["repair"],
                ["repair", "search=sa", "search.p=3.0"],
            ]
        print(tabulate([timed(folder, *command) for command in commands], ["", "Seconds", "Peak GB"], "github"))


if __name__ == "__main__":
    main()
