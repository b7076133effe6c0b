"""What a call to `fit` must share with the one that began its folder, and what it takes over from it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from swat_tf import methods
from swat_tf.storage import fingerprint
from swat_tf.storage.workspace import Workspace
from swat_tf.training import feeding, recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """The arguments of `fit` that decide its result."""

    train: Any
    validation: Any
    epochs: int
    batch_size: int | None
    shuffle: bool
    augment: Any
    class_weight: feeding.ClassWeight
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_freq: Any

    def identity(self, model: Any) -> dict[str, Any]:
        return {
            "network": fingerprint.of_config(model.classifier),
            **model.identity,
            "threat": model.training_threat.to_dict(),
            "seed": model.seed,
            **model.packing.identity,
            "data": feeding.fingerprint_of(self.train),
            "validation_data": feeding.fingerprint_of(self.validation),
            "validation": [
                model.threat.to_dict(),
                model.validation_attack.describe(),
                self.validation_steps,
                repr(self.validation_freq),
            ],
            "epochs": self.epochs,
            "batch_size": self.batch_size,
            "steps_per_epoch": self.steps_per_epoch,
            "shuffle": self.shuffle,
            "augment": bool(self.augment),
            "augmentation": self.augment.describe() if hasattr(self.augment, "describe") else None,
            "class_weight": repr(self.class_weight),
        }

    def streams(self) -> dict[str, Callable[[], Any]]:
        """For the data that isn't arrays, what gives its digests."""
        given = {
            "data": (self.train, self.steps_per_epoch),
            "validation_data": (self.validation, self.validation_steps),
        }
        return {
            name: functools.partial(feeding.digests, data, steps, self.epochs)
            for name, (data, steps) in given.items()
            if not isinstance(data, feeding.Arrays | None)
        }


@contextlib.contextmanager
def defaults_of(workspace: Workspace, model: Any) -> Iterator[None]:
    """What the user left to us becomes what the folder began with. An error in the block undoes that."""

    def change_method(name: str, value: float) -> None:
        setattr(model.method, name, value)
        model.identity["method"] = fingerprint.of_config(methods.get(model.method))
        model.train_function = None

    with contextlib.ExitStack() as undo:
        for name, value in model.method.defaults_of(workspace).items():
            undo.callback(change_method, name, getattr(model.method, name))
            change_method(name, value)
        # An optimizer from our defaults has `as_begun_in`, which gives the folder's if that differs.
        optimizer = recipe.unwrapped(model.optimizer)
        with model.distribute_strategy.scope():
            earlier = optimizer.as_begun_in(workspace) if hasattr(optimizer, "as_begun_in") else None
        if earlier:
            undo.callback(model.compile_again, model.optimizer)
            model.compile_again(earlier)
        yield
        undo.pop_all()
