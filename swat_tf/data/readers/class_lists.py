"""Files that list a model's classes, such as ImageNet's thousand."""

import collections
import re
from collections.abc import Iterable
from pathlib import Path

import orjson


def read(path: Path, found: Iterable[str]) -> tuple[str, ...]:
    """The classes in order. One that `found` has, by any of its names or its number, is spelt as there."""
    aliases = _aliases(path)
    owners = collections.defaultdict(set)
    for number, names in enumerate(aliases):
        for name in names:
            owners[_plain(name)].add(number)
    if not any(map(str.isdecimal, owners)):
        owners |= {str(number): {number} for number in range(len(aliases))}
    uses = collections.Counter(names[0] for names in aliases)
    chosen = [name if uses[name] == 1 else f"{name} ({number})" for number, (name, *_) in enumerate(aliases)]
    for name in sorted(found):
        numbers = sorted(owners.get(_plain(name), ()))
        if len(numbers) > 1:
            raise ValueError(
                f"The folder {name!r} could be any of the classes {numbers} in {path}. Name it by its number."
            )
        if numbers:
            chosen[numbers[0]] = name
    return tuple(chosen)


def _aliases(path: Path) -> list[list[str]]:
    try:
        text = path.read_text("utf-8-sig")
        entries = orjson.loads(text) if path.suffix.lower() == ".json" else text.strip().splitlines()
        # Some tools number the lines.
        if all(
            isinstance(entry, str) and re.match(rf"{n}[:,]?\s+\S", entry) for n, entry in enumerate(entries)
        ):
            entries = [entry.split(maxsplit=1)[1] for entry in entries]
        if isinstance(entries, dict):
            by_number = entries.get("id2label", entries)
            entries = [by_number[str(number)] for number in range(len(by_number))]
        aliases = [_names(entry) if isinstance(entry, str) else [*map(str, entry)][::-1] for entry in entries]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{path} can't be read as a list of classes ({error}). Give UTF-8 text with one name a line, or "
            "JSON with a list of names, or with a name for each number from 0."
        ) from None
    if len(aliases) < 2 or not all(map(any, aliases)):
        raise ValueError(f"{path} must name at least two classes, one a line, with no empty line between.")
    return aliases


def _names(entry: str) -> list[str]:
    """`n01440764 tench, Tinca tinca` has three names and, as a whole, a fourth."""
    parts = [name.strip() for name in re.sub(r"^(n\d{8})\s+(.+)", r"\2,\1", entry).split(",")]
    return [*parts, entry.strip()]


def _plain(name: str) -> str:
    return str(int(name)) if name.isdecimal() else re.sub(r"[-_\s]+", " ", name.casefold())
