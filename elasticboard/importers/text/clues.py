"""Finds out quickly which of the phrases that mark a message may occur in a block of a log."""

from collections.abc import Iterable

_DIGITS = b"0123456789"


def _without_digits(text: str) -> bytes:
    return text.encode(errors="replace").translate(None, _DIGITS)


class Clues:
    """Phrases of which a line must have one to be worth parsing."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = [(_without_digits(phrase).decode(), phrase) for phrase in sorted(phrases)]

    def in_block(self, block: str) -> list[str]:
        """Returns the phrases that the block may have.

        Most lines of a log differ only in their numbers, so few are left to search once those are gone.
        """
        distinct = b"\n".join(set(_without_digits(block).splitlines())).decode()
        return [phrase for bare, phrase in self._phrases if bare in distinct]
