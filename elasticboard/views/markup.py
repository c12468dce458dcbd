"""Builds HTML in which text stays text: whatever is not `Html` is escaped."""

from collections.abc import Iterable
from typing import TypeAlias

from markupsafe import Markup, escape

from elasticboard.events.text import printable

Html: TypeAlias = Markup
Content: TypeAlias = "str | int | Iterable[Content] | None"
Attribute: TypeAlias = str | int | float | bool | None

_VOID = frozenset({"input", "img", "meta", "link", "br"})


def _text(text: str) -> Html:
    # A lone surrogate, from a path that is not UTF-8, could not be sent at all.
    return escape(printable(text).encode(errors="replace").decode())


def join(*content: Content) -> Html:
    """Escapes and concatenates content.

    None, False and empty text leave nothing, so that `condition and part` works.
    """
    parts: list[str] = []
    for item in content:
        if isinstance(item, Html):
            parts.append(item)
        elif isinstance(item, str):
            parts.append(_text(item))
        elif item is None or isinstance(item, bool):
            continue
        elif isinstance(item, int):
            parts.append(f"{item:,}")
        else:
            parts.append(join(*item))
    return Html("".join(parts))


def tag(spec: str, /, *content: Content, **attributes: Attribute) -> Html:
    """Returns an element.

    `spec` is its name and classes, as in `div.card.wide`; `data_tip` gives `data-tip`.
    """
    name, *classes = spec.split(".")
    opening = [name, f'class="{_text(" ".join(filter(None, classes)))}"'] if any(classes) else [name]
    for key, value in attributes.items():
        if value is True:
            opening.append(key.replace("_", "-"))
        elif value is not None and value is not False:
            opening.append(f'{key.replace("_", "-")}="{_text(str(value))}"')
    start = f"<{' '.join(opening)}>"
    return Html(start if name in _VOID else f"{start}{join(*content)}</{name}>")
