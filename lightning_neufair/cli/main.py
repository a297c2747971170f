"""Entry points. Nothing slow is imported until the arguments have been checked."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lightning_neufair.cli import config
from lightning_neufair.cli.arguments import as_typed
from lightning_neufair.support.errors import InputError, UserError

INSTALLED_CONFIGS = "pkg://lightning_neufair.conf"
NOT_PASSED = 3  # The exit status of a gate.


def train(configs: str = INSTALLED_CONFIGS) -> None:
    _launch(configs, "train", _train)


def repair(configs: str = INSTALLED_CONFIGS) -> None:
    _launch(configs, "repair", _repair)


def predict(configs: str = INSTALLED_CONFIGS) -> None:
    _launch(configs, "predict", _predict)


def audit(configs: str = INSTALLED_CONFIGS) -> None:
    _launch(configs, "audit", _audit)


def _launch(configs: str, name: str, job: Callable[[DictConfig], None]) -> None:
    try:
        sys.argv[1:] = as_typed(sys.argv[1:])
    except UserError as error:
        sys.exit(f"Error: {error}")
    hydra.main(configs, name, version_base="1.3")(job)()


def _train(composed: DictConfig) -> None:
    with _as_a_command(composed) as folder:
        options = config.checked(config.TrainConfig, composed)
        options.check(is_sweep=HydraConfig.get().mode == hydra.types.RunMode.MULTIRUN)
        from lightning_neufair.cli import training

        _gate(training.train(options, folder))


def _repair(composed: DictConfig) -> None:
    with _as_a_command(composed) as folder:
        options = config.checked(config.RepairConfig, composed)
        from lightning_neufair.cli import repairing

        _gate(repairing.repair(options, folder))


def _predict(composed: DictConfig) -> None:
    with _as_a_command(composed):
        options = config.checked(config.PredictConfig, composed)
        from lightning_neufair.cli import scoring

        _gate(scoring.predict(options))


def _audit(composed: DictConfig) -> None:
    with _as_a_command(composed):
        options = config.checked(config.AuditConfig, composed)
        from lightning_neufair.cli import auditing

        _gate(auditing.audit(options))


def _gate(passed: bool | None) -> None:
    if passed is False:
        sys.exit(NOT_PASSED)


@contextmanager
def _as_a_command(composed: DictConfig) -> Iterator[Path]:
    """Yield the job's folder. A user's mistake ends in one message, and leaves no empty folder behind."""
    folder = Path(HydraConfig.get().runtime.output_dir)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' values are printed, whatever the locale can spell.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Lightning's advice on workers, devices and loggers does not apply to these small networks.
    warnings.filterwarnings("ignore", module=r"lightning\.")
    logging.getLogger().setLevel(logging.WARNING)  # Hydra lets every library's INFO through.
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_important)
    logging.getLogger("lightning.fabric.utilities.distributed").addFilter(_is_important)
    try:
        if composed.get("max_gap") is not None and HydraConfig.get().mode == hydra.types.RunMode.MULTIRUN:
            raise InputError("One exit status cannot speak for a sweep. Leave out max_gap, and read each report.json.")
        yield folder
    except (UserError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR"):
            raise
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted: the run is not finished, and the model is not repaired.")
    finally:
        if folder != Path.cwd():
            with suppress(OSError):
                folder.rmdir()


def _is_important(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING
