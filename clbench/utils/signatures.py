"""Reads the signatures of the user's functions and classes."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Returns the signature of `function`, even if an annotation is imported only under TYPE_CHECKING."""
    if sys.version_info < (3, 14):  # some GPU images ship an older Python, without deferred annotations
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)
