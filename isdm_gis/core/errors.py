"""The failures that users are meant to see, each with its exit status."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from types import MappingProxyType


class IsdmError(Exception):
    """A failure whose message is written for the user."""

    exit_status = 1
    statuses: Mapping[str, str] = MappingProxyType({})  # by species, where a command had several


class InputError(IsdmError, ValueError):
    """Bad input. The message gives the file, the row or key, the value, the rule and the fix."""

    exit_status = 2


class NotConvergedError(IsdmError):
    """The sampler did not meet the convergence rule."""

    exit_status = 3


@contextmanager
def add_error_context(subject: str) -> Iterator[None]:
    """Put `subject` in front of the message of any IsdmError raised inside."""
    try:
        yield
    except IsdmError as error:
        raise type(error)(f"{subject}: {error}") from None


def require_type(value: object, expected_type: type, hint: str) -> None:
    if not isinstance(value, expected_type):
        raise InputError(
            f"a {expected_type.__name__} is needed, not a {type(value).__name__}. {hint}"
        )


def format_names(names: Iterable[object], max_count: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [f"'{name}'" for name in names]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def suggest_names(name: str, valid_names: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`, or else lists them."""
    by_folded = {option.casefold(): option for option in valid_names}
    matches = get_close_matches(name.casefold(), by_folded, n=3)
    if matches:
        return "Did you mean " + " or ".join(f"'{by_folded[option]}'" for option in matches) + "?"
    return (
        f"Choose from {format_names(by_folded.values(), 30)}." if by_folded else "There are none."
    )
