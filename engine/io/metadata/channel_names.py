"""Derives a channel's antigen and mass from its raw names."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import lru_cache

from dgcytof.core.samples import Channel, Role
from dgcytof.io.metadata.vocabulary import ANTIGEN, ATOMIC_WEIGHTS, FLUOROCHROME, ROLES, SYNONYMS

# Names longer than this are kept, but not searched for a metal or a role.
_MAX_NAME = 200
_ISOTOPE_SPREAD = 8
_SEPARATORS = " _-.:,;/()[]<>|"
_GREEK = str.maketrans("\u03b1\u03b2\u03b3\u03b4\u03b5\u03b6\u03ba\u03bb", "abgdezkl")
_GREEK_NAME = re.compile("alpha|beta|gamma|delta|epsilon|zeta|kappa|lambda")

# R turns brackets and hyphens into points, and puts an X before a leading digit or bracket.
_METAL = re.compile(
    r"(?:^X(?=[\d.])\.?|(?<![A-Za-z0-9]))(?:"
    r"(?P<exact>[A-Za-z]{1,4})[(.](?P<weight>\d{2,3}\.\d+)[).](?:[-. ](?:Dual|Int\w*|Pulse))?"
    r"|(?P<first>[A-Za-z]{1,4})[(-]?(?P<after>\d{2,3})(?P<unit>[).]?[Dd][IiDd]|\))?"
    r"|(?P<before>\d{2,3})(?P<last>BCKG|ArAr|[A-Z][a-z](?=[A-Z])|[A-Za-z]{1,2}(?![A-Za-z0-9]))(?P<glued>)"
    r")(?(glued)|(?![A-Za-z0-9]))"
)
_COMBINED = re.compile(r"(?:Cd(?=[(.]))?[(.]1\d\d(?:[,:._]1\d\d)+[).](?:D[di])?$")
_BARE_MASS = re.compile(r"X?(\d{2,3})(?:[_:.,]\d{3})*(?:[-_ .]+(?=\w)|$)")
_ELEMENTS = {element.lower(): element for element in ATOMIC_WEIGHTS}
PULSE = re.compile(r"(.*)[-_. ]([AHW])")
_DETECTOR = re.compile(
    r"((FJ)?Comp[-_. ])?(FL ?\d+.*|(UV|[BRVY]|YG|[BRVY]L)\d{1,3}([-_.][AHW]))", re.IGNORECASE
)
_TWO_NAMES = re.compile(r"(.+?)(?: ?:: ?(.*)|<(.*)>)")


@lru_cache(maxsize=1 << 14)
def normalize_name(text: str) -> str:
    """Return `text` in lower case with only letters and digits: the form in which names are compared."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def clean_text(text: str) -> str:
    """Return `text` with accents composed, no-break spaces replaced, and both ends trimmed."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip(" \0\t\r\n\ufeff\u200b")


@lru_cache(maxsize=1 << 14)
def get_marker_key(marker: str) -> str:
    """Return a key that is equal for spellings of one marker: HLA-DR and HLADR; CCR7 and CD197_CCR7."""
    text = _GREEK_NAME.sub(lambda word: word[0][0], unicodedata.normalize("NFKC", marker).casefold())
    text = text.translate(_GREEK)
    words = re.findall(r"[^\W_]+", text)
    # A separator after a CD number is significant: CD4.1 is not CD41.
    has_subnumber = len(words) > 1 and re.fullmatch(r"cd\d+", words[0]) and words[1][0].isdigit()
    joined = words[0] + "." + "".join(words[1:]) if has_subnumber else "".join(words)
    for cut in range(1, min(len(words), 4)):
        left, right = (SYNONYMS.get("".join(part)) for part in (words[:cut], words[cut:]))
        if left and left == right:
            return left
    return SYNONYMS.get(joined, joined or text)


@dataclass(frozen=True)
class ParsedNames:
    """The content of a channel's names. `antigen` is empty if they name only a metal or a detector."""

    antigen: str
    element: str = ""
    mass: int | None = None


def is_known_antigen(name: str) -> bool:
    key = get_marker_key(name[:_MAX_NAME])
    return key in SYNONYMS or bool(ANTIGEN.fullmatch(key))


def split_names(name: str, label: str) -> tuple[str, str]:
    """Return `$PnN` and `$PnS`, which a table's header may join. A label that adds nothing is empty."""
    if not label and len(name) <= _MAX_NAME and (name_and_label := _TWO_NAMES.fullmatch(name)):
        name, label = name_and_label[1], name_and_label[2] or name_and_label[3] or ""
    return name, "" if label == name or normalize_name(label) in ("na", "nan") else label


def is_detector_name(name: str) -> bool:
    """Return whether `$PnN` has the form of a flow cytometer's parameter."""
    name = name[:_MAX_NAME]
    return bool(PULSE.fullmatch(name) or _DETECTOR.fullmatch(name) or FLUOROCHROME.search(name))


def is_measured_channel(channel: Channel) -> bool:
    """Return whether the channel's names state a metal, a fluorochrome or a detector."""
    has_metal = parse_channel_names(channel.name, channel.label).element or channel.mass
    return bool(has_metal) or is_detector_name(split_names(channel.name, channel.label)[0])


@lru_cache(maxsize=1 << 14)
def parse_channel_names(name: str, label: str) -> ParsedNames:
    name, label = clean_text(name), clean_text(label)
    if max(len(name), len(label)) > _MAX_NAME:
        return ParsedNames(label or name)
    name, label = split_names(name, label)
    from_name = _split_metal(name, None)
    if not label:
        is_detector = from_name.mass is None and _is_detector(name)
        return ParsedNames("") if is_detector else replace(from_name, antigen=_strip_dye(from_name.antigen))
    from_label = _split_metal(label.removesuffix("(v)"), from_name.mass)
    metal = from_name if from_name.mass else from_label
    if metal.mass is None and _is_detector(label):
        return ParsedNames("")
    antigen = _strip_dye(from_label.antigen) if from_label.antigen else from_name.antigen
    return ParsedNames(antigen, metal.element, metal.mass)


def get_antigen_key(name: str, label: str = "") -> str:
    """Return the key of the antibody that a channel's names state, or "" if they state none."""
    antigen = parse_channel_names(name, label).antigen
    return antigen and get_marker_key(antigen)


def _split_metal(text: str, expected_mass: int | None) -> ParsedNames:
    if combined := _COMBINED.search(text):
        return ParsedNames(text[: combined.start()].strip(_SEPARATORS), "Cd")
    for match in _METAL.finditer(text):
        element_text = match["exact"] or match["first"] or match["last"]
        mass = round(float(match["weight"] or match["after"] or match["before"]))
        element = _ELEMENTS.get(element_text.lower(), "")
        if (
            not element
            or abs(mass - ATOMIC_WEIGHTS[element]) > _ISOTOPE_SPREAD
            or expected_mass not in (None, mass)
        ):
            continue
        remainder = (
            f"{text[: match.start()].strip(_SEPARATORS)} {_strip_separators(text[match.end() :])}".strip()
        )
        # CD112 is an antigen, and so is Cd112 by itself. Cd112Di, 112Cd and Cd112_CD45 are cadmium.
        lacks_unit = element == "Cd" and match["first"] and not match["unit"]
        if lacks_unit and (element_text != "Cd" or not (remainder or expected_mass)):
            continue
        if remainder and (nested := _split_metal(remainder, mass)).mass:
            remainder = nested.antigen
        return ParsedNames(remainder, element, mass)
    if (
        (mass_match := _BARE_MASS.match(text))
        and 75 <= (mass := int(mass_match[1])) <= 209
        and expected_mass in (None, mass)
    ):
        has_several_masses = len(re.findall(r"\d{3}", mass_match[0])) > 1
        remainder = text[mass_match.end() :]
        if expected_mass or remainder:
            return ParsedNames(remainder, "", None if has_several_masses else mass)
    return ParsedNames(text.strip())


def _strip_separators(text: str) -> str:
    """Strip the punctuation that joined `text` to a metal, but keep balanced brackets."""
    text = text.lstrip(_SEPARATORS).rstrip(" _.")
    return (
        text.rstrip(")]") if text.count(")") + text.count("]") > text.count("(") + text.count("[") else text
    )


def _is_detector(text: str) -> bool:
    return bool(
        _DETECTOR.fullmatch(text) or (FLUOROCHROME.search(text) and not _strip_dye(text, keep_if_empty=False))
    )


def _strip_dye(text: str, keep_if_empty: bool = True) -> str:
    if not FLUOROCHROME.search(text):
        return text
    pulse = PULSE.fullmatch(text)
    remainder = FLUOROCHROME.sub(" ", re.sub(r"^(FJ)?Comp[-_. ]", "", pulse[1] if pulse else text))
    return " ".join(remainder.split()).strip(_SEPARATORS) or (text if keep_if_empty else "")


def get_role(antigen: str) -> Role:
    """Return the role that the name `antigen` states."""
    key = normalize_name(antigen[:_MAX_NAME])
    if not key or antigen.startswith("..."):
        return "other"
    return next((role for role, pattern in ROLES.items() if pattern.fullmatch(key)), "marker")
