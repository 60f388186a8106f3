"""Prompt canonicalization for zero-shot classification with SigLIP.

It follows `evaluators/proj/image_text/prompt_engineering.py` in google-research/big_vision, which canonicalizes class
names and templates separately, and keeps the commas of a class name."""

import string
from dataclasses import dataclass

from clbench.data.classes import Classes


@dataclass(frozen=True)
class CanonicalClasses(Classes):
    """Classes whose prompts are canonicalized. `names` and `templates` keep their original spelling.

    It follows `evaluators/proj/image_text/prompt_engineering.py` in google-research/big_vision, which for SigLIP
    canonicalizes class names and templates separately, and keeps the commas of a class name.
    """

    #: A field, so that the data fingerprint differs from that of the same classes without canonicalization.
    canonicalization: str = "big_vision"

    def get_prompts(self, template_index: int = 0) -> list[str]:
        canonical_template = _canonicalize_text(self.templates[template_index], separator="{}")
        return [canonical_template.replace("{}", canonicalize_name(name)) for name in self.names]


def canonicalize_name(name: str) -> str:
    """Returns a class name as it appears in a canonicalized prompt."""
    return _canonicalize_text(name, separator=",")


def _canonicalize_text(text: str, separator: str) -> str:
    """Returns `text` in lower case, with a space for `_` and without ASCII punctuation other than `separator`."""
    parts = text.replace("_", " ").split(separator)
    parts = ["".join(character for character in part if character not in string.punctuation) for part in parts]
    return " ".join(separator.join(parts).lower().split())
