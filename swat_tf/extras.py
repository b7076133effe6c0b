"""Optional features say what to install when their packages are missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional feature, such as `"serve"` or `"report"`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs the package {error.name}. In a clone of swat-tf, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
