"""Assigns each sample a unique name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

from dgcytof.core.message_formatting import format_list
from dgcytof.io.metadata.sample_sheet import SampleKey, SampleRow
from dgcytof.io.validation_report import ValidationReport


def assign_sample_names(
    keys: Sequence[SampleKey], rows: Sequence[SampleRow | None], report: ValidationReport
) -> list[str]:
    """Return each sheet id, else `sample` value, else file stem, lengthened where two collide."""
    row_counts = Counter(row.line for row in rows if row)
    ids = [row.id if row and row_counts[row.line] == 1 else "" for row in rows]
    names = [sample_id or key.value or key.stem for sample_id, key in zip(ids, keys, strict=True)]
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        indices_by_name.setdefault(name, []).append(index)
    used_names = set(names)
    for name, indices in indices_by_name.items():
        if len(indices) > 1:
            renamed = [index for index in indices if not ids[index]]
            candidates = zip(
                *(_generate_names(keys[index], number) for number, index in enumerate(renamed, 1)),
                strict=True,
            )
            new_names = next(
                candidate
                for candidate in candidates
                if len(set(candidate)) == len(candidate) and not used_names & set(candidate)
            )
            used_names.update(new_names)
            for index, new_name in zip(renamed, new_names, strict=True):
                names[index] = new_name
            report.add_note(
                name, f"is the name of {len(indices)} samples, and becomes {format_list(new_names)}"
            )
    return names


def _generate_names(key: SampleKey, number: int) -> Iterator[str]:
    """Yield names of increasing length: with the file's stem, directories, suffix, and finally `number`."""
    name = f"{key.stem}_{key.value.removeprefix(f'{key.stem}_')}" if key.value else key.stem
    directories = key.path.parts[1:-1] if key.path else ()
    for depth in range(4):
        yield "_".join([*directories[max(0, len(directories) - depth) :], name])
    yield f"{name}_{key.path.suffix[1:]}" if key.path else name
    for underscore_count in count(1):
        yield f"{name}{'_' * underscore_count}{number}"
