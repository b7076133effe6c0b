"""Collects per-example values chunk by chunk."""

from typing import Any

import numpy as np


class Columns:
    """Named arrays that grow together, one row per example."""

    def __init__(self) -> None:
        self._parts: list[dict[str, np.ndarray]] = []
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def add(self, **columns: np.ndarray) -> None:
        self._parts.append(columns)
        self._rows += len(next(iter(columns.values())))

    def joined(self) -> dict[str, Any]:
        return {name: np.concatenate([part[name] for part in self._parts]) for name in self._parts[0]}
