"""A run's folder. report.json is written last, and marks the run as finished."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from lightning_neufair.repair.frontier import Frontier
from lightning_neufair.report.saving import Reportable
from lightning_neufair.support.files import replacing, write_text
from lightning_neufair.tabular.model import MODEL_FILE, TRAINING_ROWS_FILE, TableModel
from lightning_neufair.tabular.splitting import SPLIT_NAMES

BEST_EPOCH_FILE = "best-epoch.ckpt"
UNREPAIRED_FILE = "unrepaired.ckpt"
RUNNING = ".running"
FINISHED = "report.json"
FILES = (
    MODEL_FILE,
    TRAINING_ROWS_FILE,
    BEST_EPOCH_FILE,
    UNREPAIRED_FILE,
    FINISHED,
    "report.html",
    "config.yaml",
    "split.csv",
    "frontier.csv",
    "frontier.png",
)


def latest(root: Path) -> Path:
    finished = [marker for marker in root.glob(f"**/{FINISHED}") if marker.with_name(MODEL_FILE).is_file()]
    if not finished:
        raise FileNotFoundError(
            f"There is no finished run under {root}/. Train a model first, or name one with run=DIR."
        )
    return max(finished, key=lambda marker: marker.stat().st_mtime_ns).parent


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold a folder for one run. Of two that start together, only one can create the marker."""
    marker = folder / RUNNING
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        raise FileExistsError(
            f"Another run is using {folder}. Choose another hydra.run.dir, or delete {marker} if that run was killed."
        ) from None
    try:
        if taken := [name for name in FILES if (folder / name).exists()]:
            raise FileExistsError(
                f"{folder} already holds a run's file, {taken[0]}, which this run would overwrite. "
                "Choose another hydra.run.dir."
            )
        yield
    finally:
        marker.unlink()


def write_reports(result: Reportable, html: Path, data: Path) -> list[Path]:
    result.save_report(html)
    result.save_report(data)
    return [html, data]


def write_run(folder: Path, model: TableModel, options: Any, frontier: Frontier | None) -> list[Path]:
    """Write everything, and return the paths that a user most needs."""
    assert model.training is not None
    model.save(folder / MODEL_FILE)
    write_text(folder / "config.yaml", OmegaConf.to_yaml(options))
    write_text(
        folder / "split.csv", "\n".join(["split", *np.array([*SPLIT_NAMES, "unused"])[model.training.splits], ""])
    )
    written = [folder / MODEL_FILE]
    if frontier is not None:
        rows = frontier.rows()
        lines = [rows[0], *(row.values() for row in rows)]
        write_text(folder / "frontier.csv", "".join(",".join(map(str, line)) + "\n" for line in lines))
        with replacing(folder / "frontier.png") as file:
            frontier.plot().savefig(file, format="png", dpi=130)
        written += [folder / "frontier.csv", folder / "frontier.png"]
        for t, result in frontier.results.items():
            written.append(folder / f"frontier-t{t:g}.mask")
            result.mask.save(written[-1])
    return written + write_reports(model.result, folder / "report.html", folder / FINISHED)


def shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def list_written(paths: list[Path]) -> str:
    return "\nWrote\n" + "\n".join(f"  {shown(path)}" for path in paths)
