"""Opens a workspace or Gating-ML file, and pairs FCS files with their gates before any event is read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dgcytof.core.errors import InputError
from dgcytof.core.message_formatting import format_list
from dgcytof.io.fcs.header import read_header
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.gates.workspace import elements, flowjo, flowjo_samples
from dgcytof.io.gates.workspace.definitions import SampleGates
from dgcytof.io.gates.workspace.gating_ml import GatingMlDocument
from dgcytof.io.inputs import OpenedInput
from dgcytof.io.metadata.channel_names import clean_text, get_antigen_key
from dgcytof.io.validation_report import ValidationReport


class Workspace:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._gating_ml, self._samples = None, []
        with self._translate_errors():
            root = elements.read_document(path)
            if root.tag == "Gating-ML":
                self._gating_ml = GatingMlDocument(root)
            elif root.tag != "Workspace":
                raise ValueError(f"its root element is {root.tag}")
            elif int((version := root.get("flowJoVersion", "0")).partition(".")[0]) < 10:
                raise ValueError(f"its flowJoVersion is {version}")
            else:
                self._samples = flowjo_samples.read_samples(root)

    @property
    def stores_counts(self) -> bool:
        return self._gating_ml is None

    def locate_files(self) -> list[Path]:
        """Return the default inputs: the workspace's directory, and the files that it refers to."""
        directory = self.path.parent
        paths = flowjo_samples.locate_files(self._samples, directory)
        has_fcs = any(directory.glob("*.[fF][cC][sS]"))
        return [directory, *paths] if has_fcs or not paths else paths

    def match_files(
        self, files: Sequence[OpenedInput], report: ValidationReport
    ) -> list[tuple[OpenedInput, SampleGates]]:
        """Return the files that have gates, with them. Those that name their antibodies come first."""
        with self._translate_errors():
            if self._gating_ml is None:
                pairs = self._match_flowjo_samples(files, report)
            else:
                pairs = [(item, self._gating_ml.read_sample_gates(_get_file_names(item))) for item in files]
        if not any(sample.gates for _, sample in pairs) and not report.problems:
            raise InputError(
                f"{self.path}: has no gates for {format_list(item.origin for item in files)}. "
                "Give the FCS files that it was made from, under the names that they have in it."
            )
        return sorted(pairs, key=lambda pair: not _names_antibodies(pair[0]))

    def _match_flowjo_samples(
        self, files: Sequence[OpenedInput], report: ValidationReport
    ) -> list[tuple[OpenedInput, SampleGates]]:
        samples = flowjo_samples.match_samples(files, self._samples, str(self.path), report)
        # FlowJo adds every file with "comp" in its name to the group of controls.
        has_specimen = any(sample and sample.has_gates and not sample.is_control for sample in samples)
        pairs = []
        for item, sample in zip(files, samples, strict=True):
            if sample and sample.is_control and has_specimen:
                report.add_warning(
                    item.origin, f"is in the Compensation group of {self.path.name}, and is excluded"
                )
            elif not sample or not sample.has_gates:
                report.add_warning(item.origin, f"has no gates in {self.path.name}, and is excluded")
            elif sample.event_count not in (None, item.data.events):
                report.add_problem(
                    item.origin,
                    f"has {item.data.events:,} events, but sample {sample.name} of {self.path} has "
                    f"{sample.event_count:,}, so it is another file. Give the file that was gated.",
                )
            else:
                pairs.append((item, flowjo.read_sample_gates(sample.element)))
        return pairs

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except elements.PARSE_ERRORS as error:
            raise InputError(
                f"{self.path}: is not a FlowJo 10 workspace or a Gating-ML 2.0 file that can be read "
                f"({elements.describe_error(error)}). Export each gate as an FCS file instead."
            ) from None


def _get_file_names(item: OpenedInput) -> set[str]:
    assert isinstance(item.data, FcsSource)
    return {clean_text(item.data.path.name), clean_text(read_header(item.data.path).get_value("$FIL"))}


def _names_antibodies(item: OpenedInput) -> bool:
    markers = (channel for channel in item.data.channels if channel.role == "marker")
    return any(get_antigen_key(channel.name, channel.label) for channel in markers)
