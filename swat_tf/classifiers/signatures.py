"""Chooses the signature of a SavedModel to attack, on disk or served, and reads what it takes."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from swat_tf.formats import exports

TOKENS = (
    "The model takes tokens or text, and a small change to a token's number means nothing. "
    "Use the part of the model after the embedding or decoding, whose inputs are real numbers."
)


def pick_signature(names: Collection[str], choice: str | None, *, ours: bool) -> str:
    """The user's choice, else the exact logits of one of our exports, else the default or only signature."""
    names = sorted(name for name in names if not name.startswith("__"))
    if choice is not None:
        if choice not in names:
            raise ValueError(f"The model has no signature {choice!r}. Its signatures are {names}.")
        return choice
    if ours:
        return exports.LOGITS_SIGNATURE
    if exports.DEFAULT_SIGNATURE in names:
        return exports.DEFAULT_SIGNATURE
    if not names:
        raise ValueError("The SavedModel has no signatures. Save it again with `signatures=`.")
    if len(names) > 1:
        raise ValueError(f"The model has several signatures: {names}. Pick one with `signature=`.")
    return names[0]


def check_input(names: Sequence[str], dtypes: Sequence[tf.DType | str]) -> None:
    """Refuses a model whose input can't be perturbed."""
    if len(names) != 1:
        raise ValueError(
            f"The model has {len(names)} inputs: {list(names)}. Only models with one input are supported: "
            "wrap it in one that splits a single array."
        )
    dtype = tf.as_dtype(dtypes[0])
    if not (dtype.is_floating or dtype == tf.uint8):
        raise ValueError(f"Its input is {dtype.name}. {TOKENS}")


def batch_and_example(shape: tf.TensorShape) -> tuple[int | None, tuple[int | None, ...] | None]:
    """The fixed batch size and the shape of one example. Either is None if it isn't declared."""
    return (shape[0], tuple(shape[1:])) if shape.rank else (None, None)


def to_input_type(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.saturate_cast(tf.round(x), dtype) if dtype.is_integer else tf.cast(x, dtype)
