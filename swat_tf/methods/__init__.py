"""Training methods, by class or by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from swat_tf.attacks import FGSM
from swat_tf.core.configurable import constructor_arguments
from swat_tf.methods.atda import ATDA
from swat_tf.methods.base import GUARDED, Batch, Method, Pass, Shard
from swat_tf.methods.baselines import Fast, Gaussian, Madry, Mixed, Natural
from swat_tf.methods.consistency import ALP, MART, TRADES
from swat_tf.methods.free import Free
from swat_tf.methods.pc import PC
from swat_tf.methods.sat import SAT
from swat_tf.methods.single_step import NFGSM, SSAT
from swat_tf.methods.swat import SWAT

__all__ = [
    "ALP", "ATDA", "GUARDED", "MART", "NAMES", "NFGSM", "PC", "SAT", "SSAT", "SWAT", "TRADES",
    "Batch", "Fast", "Free", "Gaussian", "Madry", "Method", "Mixed", "Natural", "Pass", "Shard", "get",
]  # fmt: skip

_PAPER = partial(SWAT, weight=0.5, clean_weight=1.0, clean_share=1.0, attack=FGSM(), warmup=0.0)
_BY_NAME: dict[str, Callable[..., Method]] = {
    "swat": SWAT,
    "swat-paper": partial(_PAPER, by_label=False),
    "swat-star-paper": partial(_PAPER, by_label=True),
    "sat": SAT,
    "natural": Natural,
    "pgd": Madry,
    "mixed": Mixed,
    "alp": ALP,
    "atda": ATDA,
    "free": Free,
    "fast": Fast,
    "ssat": SSAT,
    "pc": PC,
    "trades": TRADES,
    "mart": MART,
    "n-fgsm": NFGSM,
    "gaussian": Gaussian,
}
NAMES = tuple(_BY_NAME)


def get(method: str | Method, **options: Any) -> Method:
    """A new, untrained method: the one of that name, or a copy of the one given, with `options` changed."""
    if isinstance(method, Method):
        return type(method)(**constructor_arguments(method, Method) | options)
    if method not in NAMES:
        raise ValueError(f"Unknown method {method!r}. Give a `Method`, or one of: {', '.join(NAMES)}.")
    return _BY_NAME[method](**options)
