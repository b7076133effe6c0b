"""Shows a result's tables in a terminal or a notebook. Users' text stays text in both."""

import html
import io
from collections.abc import Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    """Text cells. The first column holds names, and the others figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


# A line of text, or a table. The first block is the title.
type Block = str | Table


class Displayed:
    """Shows `blocks()` in a terminal or a notebook."""

    def blocks(self) -> list[Block]:
        raise NotImplementedError

    def __rich__(self) -> Any:
        return to_rich(self.blocks())

    def _repr_html_(self) -> str:
        return to_html(self.blocks())

    def __repr__(self) -> str:
        return to_text(self.blocks())


def percent(fraction: float | None, missing: str = "") -> str:
    """To one decimal, but never rounded up to 100%."""
    if fraction is None or fraction != fraction:
        return missing
    return f"{min(fraction, 0.999) if fraction < 1 else fraction:.1%}"


def printable(text: str) -> str:
    """Spells out control characters, which could hide or reorder text, and which SVG forbids."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def to_rich(blocks: Sequence[Block]) -> Any:
    import rich.box
    import rich.console
    import rich.table
    import rich.text

    def text(value: str, style: str = "") -> rich.text.Text:
        return rich.text.Text(printable(value), style)

    parts: list[Any] = []
    for block in blocks:
        if isinstance(block, str):
            parts.append(text(block, "yellow" if block.startswith("Warning") else "" if parts else "bold"))
            continue
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
        for number, name in enumerate(block.header):
            table.add_column(text(name), justify="right" if number else "left")
        for row in block.rows:
            table.add_row(*map(text, row))
        parts.append(table)
    return rich.console.Group(*parts)


def to_text(blocks: Sequence[Block]) -> str:
    import rich.console

    file = io.StringIO()
    rich.console.Console(file=file, width=100, color_system=None, force_jupyter=False).print(to_rich(blocks))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines()).strip()


def to_html(blocks: Sequence[Block]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    parts: list[str] = []
    for block in blocks:
        if isinstance(block, str):
            tag = "p" if parts else "h4"
            parts.append(f"<{tag}>{html.escape(block)}</{tag}>")
        else:
            body = "".join(row("td", cells) for cells in block.rows)
            parts.append(f"<table><thead>{row('th', block.header)}</thead><tbody>{body}</tbody></table>")
    return "\n".join(parts)
