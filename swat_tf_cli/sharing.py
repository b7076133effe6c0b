"""Lets commands share options, as the fields of a dataclass."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

type Command = Callable[..., None]


def taking(shared: type, leading: int, other_flags: Mapping[str, str]) -> Callable[[Command], Command]:
    """Shows Typer the fields of `shared` in place of a command's first parameter.

    The first `leading` of them come before the command's own options, and the others after. The library's
    errors name its arguments: each becomes the option of the same name, or that in `other_flags`.
    """
    fields = inspect.signature(shared).parameters
    common = list(fields.values())

    def decorate(command: Command) -> Command:
        _, *own = inspect.signature(command).parameters.values()
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*common[:leading], *own, *common[leading:])]
        flags = {p.name: "--" + p.name.replace("_", "-") for p in parameters} | dict(other_flags)

        @functools.wraps(command)
        def run(**values: Any) -> None:
            try:
                command(shared(**{name: values.pop(name) for name in fields}), **values)
            except ValueError as error:
                message = re.sub(r"`([\w=]+?)=?`", lambda name: flags.get(name[1], name[0]), str(error))
                raise ValueError(message) from error

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
