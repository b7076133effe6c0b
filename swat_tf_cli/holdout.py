"""The test examples of a source that has none: those that training left out, which its export records."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from swat_tf.data import Split

FRACTION = 0.2


def divide(examples: Split) -> tuple[Split, Split]:
    from swat_tf import data

    return data.hold_out(examples, FRACTION)


def describe(examples: Split) -> dict[str, Any]:
    """Equal for the same examples, divided in the same way."""
    from swat_tf.formats import fingerprint

    return {"fraction": FRACTION, "of": fingerprint.of_arrays(examples)}
