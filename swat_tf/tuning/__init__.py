"""Searches for lambda, the training epsilon and the learning rate, with Keras Tuner."""

from typing import TYPE_CHECKING, Any

from swat_tf.tuning.search import NoWinner, Search, tune

if TYPE_CHECKING:
    from swat_tf.tuning.hypermodel import SWATHyperModel

__all__ = ["NoWinner", "SWATHyperModel", "Search", "tune"]


def __getattr__(name: str) -> Any:
    # Keras Tuner is slow to import, and most programs never search.
    if name == "SWATHyperModel":
        from swat_tf.tuning.hypermodel import SWATHyperModel

        return SWATHyperModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
