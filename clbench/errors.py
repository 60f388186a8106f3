"""The exceptions that commands raise, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Invalid input. The message says what is wrong and how to fix it."""


class RunError(Exception):
    """A run failed although its input was accepted."""


class ProcessDiedError(RunError):
    """A child process crashed or was killed."""


def make_unknown_name_error(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """Returns the error for a `name` that is not in `choices`. It suggests the closest match."""
    sorted_choices = sorted(choices)
    matches = get_close_matches(name.lower(), sorted_choices, n=1)
    hint = f" Did you mean '{matches[0]}'?" if matches else ""
    return UserError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(sorted_choices) or '(none available)'}.")


def format_truncated_list(items: Iterable[str], max_count: int = 5) -> str:
    """Joins the first `max_count` items with commas, and appends the number of omitted ones."""
    item_list = list(items)
    suffix = f" and {len(item_list) - max_count} more" if len(item_list) > max_count else ""
    return ", ".join(item_list[:max_count]) + suffix
