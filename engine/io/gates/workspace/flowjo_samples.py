"""Matches FCS files to the samples of a FlowJo workspace, whose names need not be unique."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element

from dgcytof.core.message_formatting import format_list
from dgcytof.io.fcs.header import parse_count, read_header
from dgcytof.io.fcs.source import FcsSource
from dgcytof.io.gates.workspace.flowjo import find_child_nodes, read_keywords
from dgcytof.io.inputs import OpenedInput
from dgcytof.io.metadata.channel_names import clean_text
from dgcytof.io.validation_report import ValidationReport

_IDENTITY_KEYWORDS = ("$DATE", "$BTIM", "$ETIM", "$FIL", "GUID")


@dataclass(frozen=True, eq=False)
class WorkspaceSample:
    """`path_parts` are the directories and file name in the sample's URI, as on the lab's computer."""

    element: Element
    name: str
    path_parts: tuple[str, ...]
    keywords: dict[str, str]
    event_count: int | None
    has_gates: bool
    is_control: bool


def read_samples(root: Element) -> list[WorkspaceSample]:
    control_ids = {
        reference.get("sampleID")
        for group in root.iterfind("Groups/GroupNode/Group")
        if group.get("role") == "ws.group.dlog.compensation" or group.get("name") == "Compensation"
        for reference in group.iterfind("SampleRefs/SampleRef")
    }
    samples = []
    for element in root.iterfind("SampleList/Sample"):
        if (node := element.find("SampleNode")) is None:
            raise KeyError("SampleNode")
        uri = "".join(data_set.get("uri", "") for data_set in element.findall("DataSet")[:1])
        parts = tuple(filter(None, re.split(r"[/\\]", unquote(uri.removeprefix("file:")))))
        keywords = read_keywords(element)
        event_count = parse_count(node.get("count", "")) or parse_count(keywords.get("$TOT", ""))
        has_gates, is_control = bool(find_child_nodes(node)), node.get("sampleID") in control_ids
        samples.append(
            WorkspaceSample(
                element, node.get("name", ""), parts, keywords, event_count, has_gates, is_control
            )
        )
    return samples


def locate_files(samples: Sequence[WorkspaceSample], directory: Path) -> list[Path]:
    """Return the gated samples' files that exist below `directory`, or else at their recorded paths."""
    paths = []
    for parts in (sample.path_parts for sample in samples if sample.has_gates and sample.path_parts):
        candidates = [*(directory.joinpath(*parts[start:]) for start in range(len(parts))), Path("/", *parts)]
        paths += [path for path in candidates if os.path.isfile(path)][:1]
    return paths


def match_samples(
    files: Sequence[OpenedInput], samples: Sequence[WorkspaceSample], origin: str, report: ValidationReport
) -> list[WorkspaceSample | None]:
    """Return each file's sample, or None. A file or a sample with two equally good matches is a problem."""
    claims: dict[WorkspaceSample, dict[int, tuple[int, ...]]] = {}
    for index, item in enumerate(files):
        assert isinstance(item.data, FcsSource)
        scores = _score_samples(item.data, samples)
        best = [sample for sample, score in scores.items() if score == max(scores.values())]
        if len(best) == 1:
            claims.setdefault(best[0], {})[index] = scores[best[0]]
        elif any(sample.has_gates for sample in best):
            report.add_problem(
                item.origin,
                f"matches {len(best)} samples of {origin} equally well "
                f"({format_list('/'.join(sample.path_parts) or sample.name for sample in best)}). Give the "
                "file the name and the directory that it has there, or remove the other samples.",
            )
    matches: list[WorkspaceSample | None] = [None] * len(files)
    for sample, file_scores in claims.items():
        indices = [index for index, score in file_scores.items() if score == max(file_scores.values())]
        matches[indices[0]] = sample
        if len(indices) > 1 and sample.has_gates:
            report.add_problem(
                format_list(files[index].origin for index in indices),
                f"all match sample {sample.name} of {origin}. Give only the file that was gated.",
            )
    return matches


def _score_samples(
    source: FcsSource, samples: Sequence[WorkspaceSample]
) -> dict[WorkspaceSample, tuple[int, ...]]:
    """Score the samples that have the file's name or its `$FIL`. A greater score is a better match."""
    header = read_header(source.path)
    keywords = {key: header.get_value(key).strip() for key in _IDENTITY_KEYWORDS}
    parts, original_name = list(map(_fold_name, source.path.parts[::-1])), _fold_name(keywords["$FIL"])
    scores: dict[WorkspaceSample, tuple[int, ...]] = {}
    for sample in samples:
        sample_parts = list(map(_fold_name, sample.path_parts[::-1]))
        # FlowJo names a sample by its file name or by a keyword, depending on a preference.
        names = {*sample_parts[:1], _fold_name(sample.name), _fold_name(sample.keywords.get("$FIL", ""))}
        if names.isdisjoint(filter(None, [parts[0], original_name])):
            continue
        shared_depth = sum(takewhile(bool, map(eq, parts, sample_parts)))
        conflict_count = sum(
            bool(value) and sample.keywords.get(key, "") not in ("", value) for key, value in keywords.items()
        )
        scores[sample] = (
            shared_depth > 0,
            -conflict_count,
            shared_depth,
            sample.event_count in (None, source.events),
            parts[0] in names,
            sample.has_gates,
        )
    return scores


def _fold_name(name: str) -> str:
    return clean_text(name).casefold()
