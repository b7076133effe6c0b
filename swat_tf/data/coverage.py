"""Whether a measurement's threat reaches what the user meant it to."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from swat_tf.core.threat import Threat
from swat_tf.data.packing import CATEGORY_COUNTS, Packing


def check_order(x: Any, packing: Packing, threat: Threat, are_bounds_given: bool) -> None:
    """Settings by position could follow the table's order or the model's, so those must be the same."""
    names = packing.layout.names if packing.layout else ()
    given = tuple(name for name in getattr(x, "columns", names) if name in names)
    has_list = are_bounds_given and isinstance(threat.bounds, tuple) and any(map(np.ndim, threat.bounds))
    if given != names and (has_list or isinstance(threat.epsilon, list)):
        raise ValueError(
            "The table's columns are in another order than the model's, so `epsilon` or `bounds` by position "
            "could mean either. Give them by name, as a dictionary."
        )


def remarks(threat: Threat, packing: Packing, record: Mapping[str, Any]) -> tuple[list[str], str]:
    """Notes on what the attacker could not change, and a doubt if categories are known to be missing."""
    if not (layout := packing.layout):
        return [], ""
    fixed = [] if threat.is_per_feature else [field.name for field in layout.fields if not field.is_real]
    notes = [f"These inputs hold text or whole numbers, and were not attacked: {fixed}."] * bool(fixed)
    counts = {name: len(packing.categories[name]) for name, each in threat.choices.items() if not each.among}
    if lone := [name for name, count in counts.items() if count < 2]:
        raise ValueError(
            f"Only one category of {lone[0]!r} is known, so the attacker would have no choice. List those "
            "that they can choose `among`."
        )
    if counts:
        listed = ", ".join(f"{count:,} for {name}" for name, count in counts.items())
        notes.append(f"The attacks chose among the categories that are known: {listed}.")
    trained = {layout.names[int(place)]: count for place, count in record.get(CATEGORY_COUNTS, {}).items()}
    short = [name for name, count in counts.items() if count < trained.get(name, 0)]
    doubt = (
        f"The model was trained on more categories of {short} than these examples have, and its server "
        "doesn't name them. List those that an attacker can choose `among`."
    )
    return notes, doubt * bool(short)
