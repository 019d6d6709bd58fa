"""HTML in which text is always escaped."""

from collections.abc import Collection, Iterable, Sequence
from html import escape


class Html(str):
    """Markup. Any other value that goes into a tag is text."""


def tag(name: str, *children: object, **attributes: str) -> Html:
    """`class_` spells the attribute `class`."""
    opening = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items() if value)
    inner = "".join(child if isinstance(child, Html) else escape(str(child)) for child in children)
    return Html(f"<{name}{opening}>{inner}</{name}>")


def table(head: Sequence[str], rows: Iterable[Sequence[object]], marked: Collection[int] = ()) -> Html:
    lines = (
        tag("tr", *(tag("td", cell) for cell in row), class_="marked" * (at in marked)) for at, row in enumerate(rows)
    )
    return tag("div", tag("table", tag("tr", *(tag("th", title) for title in head)), *lines), class_="scroll")
