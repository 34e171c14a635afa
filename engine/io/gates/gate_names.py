"""Splits the names of gate files into samples and populations."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from dgcytof.io.metadata.channel_names import clean_text

# Words of this kind belong to a population's name: CD4_naive and CD8_naive are not two donors.
_CELL_WORD = re.compile(
    r"(cd\d+.*|[bt]|[bt]cells?|t(h\d+|regs?|fh|cm|em|emra|n)|nkt?|mait|ilc\d?|[cmp]?dc\d?s?|gdt?|ig[admg].*|hla.*"
    r"|naive|memory|effector|central|(im)?mature|(non)?classical|intermediate|activated|pre|pro|non|plasma.*"
    r"|mono(cyte)?s?|lymph.*|myeloid|(neutro|baso|eosino)(phils?)?|granulo.*)([-+ ].*)?",
    re.IGNORECASE,
)
_SAMPLE_WORD = re.compile(
    r"(d|p|s|h|m|hd|pt|id|donor|patient|subject|sample|specimen|mouse|rep|tube|well|day|batch)[- ]?\d+[a-z]?",
    re.IGNORECASE,
)
_SAMPLE_PREFIX = re.compile(rf"({_SAMPLE_WORD.pattern})[-. ]+(?=\S)", re.IGNORECASE)

Words = list[str]


def split_names(stems: Sequence[str], acquisition_ids: Sequence[str]) -> list[tuple[str, str]]:
    """Return the sample and population of each file in a directory. The sample may be empty.

    Names are split at an underscore. A prefix that all share is the sample. So is a prefix that varies, if it
    looks like a sample name, or if the remainders recur and the files are from several acquisitions.
    """
    stems = list(map(clean_text, stems))
    if all(map(_SAMPLE_PREFIX.match, stems)) and not any("_" in stem for stem in stems):
        stems = [_SAMPLE_PREFIX.sub(r"\1_", stem, count=1) for stem in stems]
    names = [stem.split("_") for stem in stems]
    if len(names) == 1:
        cut = next(
            (index for index, word in enumerate(names[0]) if _CELL_WORD.fullmatch(word)), len(names[0]) - 1
        )
        return _split_at(names, [cut])
    # BD's software names gates P1, P2, so a sample comes last only after a recognized population word.
    heads = [words[:-1] for words in names]
    is_sample_last = all(heads) and all(_SAMPLE_WORD.fullmatch(words[-1]) for words in names)
    if is_sample_last and _has_variety(heads) and any(_CELL_WORD.fullmatch(head[-1]) for head in heads):
        inner = split_names(list(map("_".join, heads)), acquisition_ids)
        return [
            ("_".join(filter(None, [s, words[-1]])), p) for (s, p), words in zip(inner, names, strict=True)
        ]

    is_one_acquisition = all(acquisition_ids) and len(set(acquisition_ids)) == 1
    best = 0
    for cut in range(1, min(map(len, names))):
        last = {words[cut - 1] for words in names}
        tails = [words[cut:] for words in names]
        if all(map(_CELL_WORD.fullmatch, last)):
            if len(last) > 1:
                break
            continue
        if not _has_variety(tails) or all("".join(tail).isdecimal() for tail in tails):
            continue
        is_shared = len({tuple(words[:cut]) for words in names}) == 1
        is_sample_word = all(map(_SAMPLE_WORD.fullmatch, last))
        if (
            is_shared
            or is_sample_word
            or (len(last) == 1 and best == cut - 1 > 0)
            or (_mostly_recur(tails) and not is_one_acquisition)
        ):
            best = cut
    cuts = [best] * len(names)
    if not is_one_acquisition and not _mostly_recur([words[best:] for words in names]):
        cuts = _find_cuts_from_end(names) or cuts
    return _split_at(names, cuts)


def _find_cuts_from_end(names: Sequence[Words]) -> list[int] | None:
    """Return split indices for sample names with different word counts: `ctrl_NK` and `pt_1_NK`."""
    cuts = [
        next((index for index, word in enumerate(words) if _CELL_WORD.fullmatch(word)), len(words) - 1)
        for words in names
    ]
    tails = [words[cut:] for words, cut in zip(names, cuts, strict=True)]
    is_valid = (
        all(cuts)
        and _has_variety(tails)
        and _mostly_recur(tails)
        and not any("".join(t).isdecimal() for t in tails)
    )
    return cuts if is_valid else None


def _has_variety(parts: Sequence[Words]) -> bool:
    return len(set(map(tuple, parts))) > 1


def _mostly_recur(tails: Sequence[Words]) -> bool:
    counts = Counter(map(tuple, tails))
    return sum(count for count in counts.values() if count > 1) * 2 > len(tails)


def _split_at(names: Sequence[Words], cuts: Sequence[int]) -> list[tuple[str, str]]:
    return [
        ("_".join(words[:cut]).strip(), "_".join(words[cut:]).strip())
        for words, cut in zip(names, cuts, strict=True)
    ]
