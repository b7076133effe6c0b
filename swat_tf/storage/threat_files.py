"""A threat in a TOML file, which a team can review and keep beside its code."""

import tomllib
from pathlib import Path
from typing import Any

from swat_tf.core.threat import Threat
from swat_tf.storage.atomic import Location

_KEYS = ("epsilon", "norm", "bounds", "target", "threshold")


def read(path: Location) -> dict[str, Any]:
    """Arguments for `evaluate` or `AdversarialModel`.

    The file is the whole of what the attacker may do, so no model's record can narrow its norm or target,
    or bound its budgets by name.
    """
    try:
        stated = tomllib.loads(Path(path).expanduser().read_text("utf-8-sig"))
        if unknown := [key for key in stated if key not in _KEYS]:
            raise ValueError(f"It has {unknown[0]!r}, which is none of {', '.join(_KEYS)}.")
        if "epsilon" not in stated:
            raise ValueError("It has no epsilon. List the budgets under [epsilon].")
        unbounded: dict[str, Any] = {"bounds": None}
        threat = Threat(**unbounded | stated)
    except (OSError, ValueError) as error:
        raise ValueError(f"Can't read the threat in {path}: {error}") from None
    return {key: getattr(threat, key) for key in ("norm", "target", *["bounds"] * threat.is_named, *stated)}
