"""Writing any report to a file."""

import json
from abc import ABC, abstractmethod
from typing import Any

from lightning_neufair.support.files import PathLike, write_text


class Reportable(ABC):
    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The contents of the JSON report."""

    @abstractmethod
    def to_html(self) -> str: ...

    def save_report(self, path: PathLike = "report.html") -> None:
        """Write the report as one self-contained HTML file, or as JSON if the name ends in .json."""
        if str(path).lower().endswith(".json"):
            write_text(path, json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n")
        else:
            write_text(path, self.to_html())
