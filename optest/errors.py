"""The signals of a check, and the wording of a misspelt name."""

from __future__ import annotations

from collections.abc import Iterable


class CheckError(AssertionError):
    """The kernel is wrong, or breaks its contract."""


class WeakCheckWarning(UserWarning):
    """The check passed, but could not have failed or left elements unverified."""


class ContractError(Exception):
    """A kernel returned something of the wrong structure. Checks turn this into a failure."""

    def __init__(self, text: str, tensor: str | None = None, returned: object = None) -> None:
        super().__init__(text)
        self.tensor, self.returned = tensor, returned


def unknown(kind: str, name: object, valid: Iterable[str], where: str = "") -> str:
    """Say that ``name`` is no valid ``kind``, and give the nearest name that is."""
    from difflib import get_close_matches

    names = list(dict.fromkeys(valid))
    text = f"unknown {kind} {name!r}{where and ' ' + where}"
    if not names:
        return f"{text}; there is none"
    folded = {n.lower(): n for n in reversed(names)}
    nearest = folded[get_close_matches(str(name).lower(), folded, n=1, cutoff=0)[0]]
    listing = f" Valid: {', '.join(names)}." if 1 < len(names) <= 12 else ""
    return f"{text}; did you mean {nearest!r}?{listing}"


def name_list(names: object, what: str) -> list[str]:
    """Read one name or a collection of names. A set is sorted, so that runs agree."""
    if isinstance(names, str):
        return [names]
    listed = list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{what} must be a name, or a list, tuple or set of names, not {names!r}")
    return sorted(listed) if isinstance(names, set | frozenset) else list(dict.fromkeys(listed))
