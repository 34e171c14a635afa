"""An input whose header has been read."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from dgcytof.core.samples import Channel
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.tables.table import Table


class OpenedInput(NamedTuple):
    """A file, a table, or one of several data sets in a file, whose name `data_set` then ends `stem`.

    `directory` is set if the user named that and not the file.
    """

    origin: str
    stem: str
    data: FcsSource | Table
    directory: Path | None = None
    data_set: str = ""

    @property
    def file_stem(self) -> str:
        return self.stem.removesuffix(f"_{self.data_set}") if self.data_set else self.stem

    def replace_channels(self, channels: tuple[Channel, ...]) -> OpenedInput:
        """Return this input with `channels`. A table is changed in place."""
        if isinstance(self.data, FcsSource):
            return self._replace(data=self.data._replace(channels=channels))
        self.data.channels = channels
        return self
