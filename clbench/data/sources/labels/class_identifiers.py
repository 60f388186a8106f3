"""Distinguishes class names from the identifiers and placeholders that datasets use as labels."""

import re
from collections.abc import Collection
from decimal import Decimal

_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?(e[+-]\d{1,2})?", re.IGNORECASE)
_IDENTIFIER = re.compile(
    r"""
    n\d{8} | \d{8}-n | [a-z_ ]+\.n\.\d\d                              # WordNet ids and synsets
    | /[mg]/[\w ]+                                                    # Open Images
    | (class|cls|label|category|cluster|id|idx|index)[\W_]*\d+
    | (?=.*\d)(?=.*[a-f])[0-9a-f]{8,}                                 # hashes
    | [0-9a-f]{8}([-_ ][0-9a-f]{4}){3}[-_ ][0-9a-f]{12}               # UUIDs
    | [\[(][\d\s.,]*[\])] | tensor\(\d+\)                             # printed arrays
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SERIAL_ID = re.compile(r"([a-z]{1,3}|group|item|object|person|sample|species|subject)[-_ ]?(\d+)", re.IGNORECASE)
_PREFIXED_NAME = re.compile(r"(?P<id>n\d{8}|\d+)(?P<separator>\. ?|[-_ ])(?P<name>[^\W\d_].*|(?<=\d{3}\.)\d+[^\d.].*)")
_PLACEHOLDER = re.compile(r"-\d+([.,]0+)?(e\+\d+)?|nan|#?n/a|<na>|\\n|[-?\N{EN DASH}\N{EM DASH}]+", re.IGNORECASE)
#: These are placeholders in some datasets and classes in others.
POSSIBLE_PLACEHOLDERS = ("na", "null", "none", "unknown", "unlabeled", "unlabelled")


def normalize_label(label: str) -> str:
    """Returns one key for all spellings of a label: 7, 007 and 7.0 are equal, and so are `_` and a space."""
    if is_number(label):  # pandas writes an integer label as 7.0, and numpy.savetxt as 7.0e+00.
        return f"{Decimal(label.replace(',', '.')).normalize():f}"
    return " ".join(label.replace("_", " ").split())


def get_natural_sort_key(text: str) -> str:
    """Returns a key that sorts numbers by value: task2 before task10."""
    return re.sub(r"\d+", lambda number: number.group().zfill(20), text.casefold())


def is_placeholder(label: str) -> bool:
    """Returns whether `label` marks a missing label, as -1 and NaN do."""
    return _PLACEHOLDER.fullmatch(label) is not None


def is_number(name: str) -> bool:
    return _NUMBER.fullmatch(name) is not None


def is_identifier(name: str) -> bool:
    """Returns whether `name` is meaningless in any prompt, as n01440764 and class_3 are."""
    return _IDENTIFIER.fullmatch(name) is not None


def are_serial_ids(names: Collection[str]) -> bool:
    """Returns whether the names are serial numbers with one prefix, such as c0, c1, c2. A310 and A320 are not."""
    digits = _get_serial_digits(names)
    return _is_zero_padded(digits) or _is_consecutive(digits, 0) or any(len(number) > 4 for number in digits)


def find_ambiguous_names(names: Collection[str]) -> list[str]:
    """Returns the names that are identifiers in some datasets and class names in others."""
    if _is_consecutive(_get_serial_digits(names), 1):  # s1 and s2 are subjects, but T1 and T2 are MRI sequences.
        return list(names)
    matches = _match_prefixed_names(names)
    if _has_distinct_names(matches) and _is_consecutive([match["id"] for match in matches], 1):
        return list(names)  # 1_cat and 2_dog have ids, but "1 person" and "2 people" do not.
    return [name for name in names if name.casefold() in ("na", "null")]


def strip_id_prefixes(labels: Collection[str]) -> dict[str, str]:
    """Returns the name in each label if all are an id and a name, as 001.Black_footed_Albatross is. Otherwise {}."""
    matches = _match_prefixed_names(labels)
    ids = [match["id"] for match in matches]
    has_ids = (
        all(match["id"].startswith("n") or match["separator"].startswith(".") for match in matches)
        or (_is_zero_padded(ids) and len(set(ids)) == len(ids) and _has_distinct_names(matches))
        or (_is_consecutive(ids, 0) and _has_distinct_names(matches))
    )
    return {match.string: match["name"] for match in matches} if has_ids else {}


def _get_serial_digits(names: Collection[str]) -> list[str]:
    """Returns each name's number if all are one short prefix and a number. Otherwise []."""
    matches = [match for name in names if (match := _SERIAL_ID.fullmatch(name))]
    has_one_prefix = len(matches) == len(names) and len({match[1] for match in matches}) == 1
    return [match[2] for match in matches] if has_one_prefix else []


def _match_prefixed_names(labels: Collection[str]) -> list[re.Match[str]]:
    matches = [match for label in labels if (match := _PREFIXED_NAME.fullmatch(label))]
    return matches if len(matches) == len(labels) else []


def _has_distinct_names(matches: list[re.Match[str]]) -> bool:
    """Returns False if only the number distinguishes the classes, as in "1 finger" and "2 fingers"."""
    return len({match["name"].removesuffix("s") for match in matches}) == len(matches)


def _is_zero_padded(digits: list[str]) -> bool:
    return any(len(number) > 1 and number.startswith("0") for number in digits)


def _is_consecutive(digits: list[str], start: int) -> bool:
    return len(digits) > 1 and set(digits) == {str(number) for number in range(start, start + len(digits))}
