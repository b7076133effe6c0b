"""Saves an object as its constructor's arguments."""

import annotationlib
import inspect
from typing import Any

import keras


def parameters_of(function: Any) -> list[inspect.Parameter]:
    """Leaves the annotations unevaluated: they may name what is imported only for type checking."""
    return list(
        inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF).parameters.values()
    )


def constructor_arguments(instance: object, base: type) -> dict[str, Any]:
    """Each constructor's arguments, from the instance's class down to `base`, read from its attributes."""
    arguments = {}
    for cls in type(instance).__mro__:
        if issubclass(cls, base) and "__init__" in vars(cls):
            parameters = parameters_of(vars(cls)["__init__"])[1:]
            named = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            arguments.update({name: getattr(instance, name) for name in named})
            if not any(p.kind is p.VAR_KEYWORD for p in parameters):
                break
    return arguments


class Configurable:
    """Gives Keras's `get_config` and `from_config` to a class that keeps each argument under its own name."""

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object(constructor_arguments(self, Configurable))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**{name: keras.saving.deserialize_keras_object(value) for name, value in config.items()})

    def __repr__(self) -> str:
        arguments = constructor_arguments(self, Configurable)
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"
