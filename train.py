"""Train a classifier, repair it and report. Try `python train.py --help`."""

from pathlib import Path

from lightning_neufair.cli.main import train

if __name__ == "__main__":
    train(str(Path(__file__).resolve().parent / "conf"))
