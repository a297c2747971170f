"""Repair an earlier run again, into a new run. Try `python repair.py --help`."""

from pathlib import Path

from lightning_neufair.cli.main import repair

if __name__ == "__main__":
    repair(str(Path(__file__).resolve().parent / "conf"))
