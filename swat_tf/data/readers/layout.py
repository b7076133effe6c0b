"""Works out which folders of images are parts, such as `train`, and which are classes."""

import collections
import dataclasses
import mimetypes
import os
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from swat_tf.data.readers.pixels import SUFFIXES

type Labelled = list[tuple[Path, str]]

_ROLES = {
    "train": "train|training|trainval",
    "test": "test|testing",
    "validation": "val|valid|validation|dev|eval|evaluation",
}
_PLAIN_NAMES = "|".join(_ROLES.values()).split("|")
_CLUTTER = ("__macosx", "lost+found", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")
_MOST_NAMED = 5


@dataclasses.dataclass(frozen=True, eq=False)
class _Folder:
    """`children` are the subfolders that hold an image somewhere. `others` is all else, at any depth."""

    path: Path
    images: list[Path]
    children: list[_Folder]
    others: list[Path]

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def role(self) -> str | None:
        """`seg_train`, `TrainingSet` and `train2017` are all for training."""
        words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", self.name)]
        found = [
            role
            for role, names in _ROLES.items()
            if any(re.fullmatch(f"({names})(set|data|images)?", word) for word in words)
        ]
        return "train" if "train" in found else found[0] if found else None

    def all_images(self) -> Iterator[Path]:
        yield from self.images
        for child in self.children:
            yield from child.all_images()


def find(path: Path, class_names: Sequence[str] | None) -> dict[str, Labelled]:
    """The files of the parts "train" and "test", each with its class. It warns of what it leaves out.

    Args:
        class_names: The model's, if known. They settle a layout that could be read in two ways.
    """
    known, whole = list(class_names or ()), _scan(path)
    top = _unwrapped(whole, known)
    if not top.children:
        raise ValueError(
            f"{path} has no labelled data. Expected images in one subfolder per class (optionally under "
            f"train/ and test/), IDX files, or train.csv and test.csv. It holds {_counted(whole)}."
        )
    parts = _parts(top, known)
    if not parts:
        _check_classes(top, known)
    labelled: dict[str, Labelled] = {}
    for part, folder in (parts or {"train": top}).items():
        names = _spelt_as(known, [child.name for child in folder.children])
        labelled[part] = [
            (image, name)
            for child, name in zip(folder.children, names, strict=True)
            for image in sorted(child.all_images(), key=str)
        ]
        known = known or names
    _check_shared_classes(labelled, path)
    _warn_of_the_rest(whole, labelled)
    return labelled


def _scan(path: Path, above: frozenset[Path] = frozenset()) -> _Folder:
    """Follows links, except those that lead back up."""
    folder, above = _Folder(path, [], [], []), above | {path.resolve()}
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if not entry.is_dir():
            (folder.images if entry.name.lower().endswith(SUFFIXES) else folder.others).append(Path(entry))
        elif not any(each.is_relative_to(Path(entry).resolve()) for each in above):
            child = _scan(Path(entry), above)
            folder.others.extend(child.others)
            folder.children.extend([child] if child.images or child.children else [])
    return folder


def _unwrapped(folder: _Folder, known: Collection[str]) -> _Folder:
    """Goes through the lone folders that unpacking an archive leaves, but not into a part or a class."""
    match folder.children:
        case [only] if only.children and not _is_class(only, known):
            is_part = only.role and not any(child.role for child in only.children)
            return folder if is_part else _unwrapped(only, known)
    return folder


def _is_class(folder: _Folder, known: Collection[str]) -> bool:
    """A name doesn't settle it: a data set may be named for a class, and "train" is also a vehicle."""
    return _is_among(folder.name, known) and not (_holds_classes(folder, known) or _holds_parts(folder))


def _holds_classes(folder: _Folder, known: Collection[str]) -> bool:
    return any(_is_among(child.name, known) for child in folder.children)


def _holds_parts(folder: _Folder) -> bool:
    return len({child.role for child in folder.children} - {None}) > 1


def _parts(top: _Folder, known: list[str]) -> dict[str, _Folder]:
    """The folders that hold each part's classes, "train" first. Empty if `top` holds the classes."""
    named = [child for child in top.children if child.role and not _is_class(child, known)]
    others = [child for child in top.children if child not in named]
    if not any(child.children for child in named) and (others or len({c.role for c in named}) < len(named)):
        return {}
    if len(named) == 1 and others and not _holds_classes(named[0], known):
        raise ValueError(
            f"In {top.path}, {named[0].name} may be a part or a class, because {_listed(others)} beside it "
            f"looks like a class. Give the classes as `class_names`, or the folder {named[0].path} alone."
        )
    parts = {}
    for part, is_for_training in (("train", True), ("test", False)):
        fitting = [child for child in named if (child.role == "train") == is_for_training]
        found = {child: inner for child in fitting if (inner := _classes_in(child, known, len(named) == 1))}
        if found:
            parts[part] = found[_preferred(list(found))]
            known = known or [child.name for child in parts[part].children]
        elif fitting and not parts:
            raise ValueError(
                f"The images in {_listed(fitting)} of {top.path} have no labels. Put them in one subfolder "
                "per class."
            )
    return parts


def _preferred(folders: list[_Folder]) -> _Folder:
    """A plain name wins over one such as `test_old`, and `test` over `val`."""

    def rank(folder: _Folder) -> int:
        name, role = folder.name.lower(), list(_ROLES).index(folder.role or "")
        return _PLAIN_NAMES.index(name) if name in _PLAIN_NAMES else len(_PLAIN_NAMES) + role

    first, *tied = (folder for folder in folders if rank(folder) == min(map(rank, folders)))
    if tied:
        raise ValueError(
            f"{first.path.parent} has several {first.role} folders: {_listed([first, *tied])}. Merge them, "
            "or move all but one away."
        )
    return first


def _classes_in(part: _Folder, known: list[str], is_alone: bool) -> _Folder | None:
    """None if it has no labels: its images lie loose, or in one folder that is no class."""
    is_trusted = is_alone or part.role == "train"
    while len(part.children) == 1 and not _is_class(only := part.children[0], known):
        if not only.children:
            return part if is_trusted and only.name.lower() != "images" else None
        part = only
    return part if part.children else None


def _check_classes(top: _Folder, known: list[str]) -> None:
    """Refuses classes whose subfolders may be parts, or the real classes."""
    names = {folder.name for folder in top.children}
    for folder in top.children:
        if _holds_parts(folder):
            raise ValueError(
                f"{folder.path} has its own {_listed(folder.children)}. If it is the data set, give it "
                f"alone. If it is a class, put the parts on top, as in train/{folder.name}/."
            )
        if len(folder.children) > 1 and {child.name for child in folder.children} <= names - {folder.name}:
            raise ValueError(f"{folder.path} repeats the classes beside it. Give it alone, or remove it.")
    inner = {frozenset(child.name.casefold() for child in folder.children) for folder in top.children}
    first = top.children[0]
    are_alike = len(top.children) > 1 and len(inner) == 1 and len(first.children) > 1
    if are_alike and not all(_is_among(name, known) for name in names):
        raise ValueError(
            f"In {top.path}, the classes may be {_listed(top.children)}, or the {_listed(first.children)} in "
            "each. For the first, give them as `class_names`. For the second, merge the outer folders, or "
            "name two of them train and test."
        )


def _check_shared_classes(labelled: dict[str, Labelled], path: Path) -> None:
    if len(labelled) < 2:
        return
    train, test = ({name for _, name in labelled[part]} for part in ("train", "test"))
    if not train & test:
        raise ValueError(
            f"The parts of {path} share no class: {_few(sorted(train))} against {_few(sorted(test))}. Give "
            "their folders the same names."
        )
    if test - train:
        warnings.warn(f"{path} has no training images of {_few(sorted(test - train))}.", stacklevel=5)


def _warn_of_the_rest(whole: _Folder, labelled: dict[str, Labelled]) -> None:
    read = {image for files in labelled.values() for image, _ in files}
    for folder, count in _unread(whole, read):
        warnings.warn(
            f"Left out {count:,} of the images in {folder}: they are in no class folder of the training "
            "part or the test part.",
            stacklevel=5,
        )
    # A README beside the classes is no loss.
    classes = {image.parent for image in read}
    if others := [file for file in whole.others if file.parent in classes or _is_picture(file)]:
        warnings.warn(
            f"Left out {_by_suffix(others)}, such as {others[0]}. Convert any images among them to JPEG or "
            "PNG.",
            stacklevel=5,
        )


def _is_picture(file: Path) -> bool:
    kind = mimetypes.guess_file_type(file)[0] or ""
    return kind.startswith("image/") or file.suffix.lower() in (".dcm", ".dng")


def _unread(folder: _Folder, read: set[Path]) -> Iterator[tuple[Path, int]]:
    if read.isdisjoint(images := list(folder.all_images())):
        yield folder.path, len(images)
        return
    if folder.images and folder.images[0] not in read:
        yield folder.path, len(folder.images)
    for child in folder.children:
        yield from _unread(child, read)


def _spelt_as(known: list[str], names: list[str]) -> list[str]:
    """`Cat` is the class `cat`, unless case tells two classes apart, as it does for letters."""
    ours, theirs = (collections.Counter(map(str.casefold, each)) for each in (names, known))
    spelling = {name.casefold(): name for name in known}
    return [spelling[key] if ours[key := name.casefold()] == theirs[key] == 1 else name for name in names]


def _is_among(name: str, known: Collection[str]) -> bool:
    return name.casefold() in map(str.casefold, known)


def _counted(folder: _Folder) -> str:
    return _by_suffix([*folder.all_images(), *folder.others]) or "no files"


def _by_suffix(files: list[Path]) -> str:
    counts = collections.Counter(file.suffix.lower() or "other" for file in files)
    return _few([f"{count:,} {suffix} file{'s' * (count > 1)}" for suffix, count in counts.most_common()])


def _listed(folders: Sequence[_Folder]) -> str:
    return _few([folder.name for folder in folders])


def _few(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)
