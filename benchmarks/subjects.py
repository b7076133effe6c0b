"""The trained models that the benchmarks attack."""

import copy
import dataclasses
from collections.abc import Callable

import numpy as np
import side_by_side

import swat_tf


def fashion(options, **reading):
    return swat_tf.data.load(options.data, **reading)


def colour(options, **reading):
    data = swat_tf.data.load(options.colour_data, **reading)
    # A folder gives its images class by class, and the benchmarks take the first ones.
    order = np.random.default_rng(0).permutation(len(data.test[1]))
    return copy.replace(data, test=tuple(values[order] for values in data.test))


def pairs(options, **reading):
    """Two garments side by side, whose class is the pair of their classes: 100 in all."""

    def paired(x, y):
        return np.concatenate([x, np.roll(x, 1, axis=0)], axis=2), 10 * y + np.roll(y, 1)

    data = fashion(options, **reading)
    return swat_tf.data.Data(data.train and paired(*data.train), paired(*data.test), bounds=data.bounds)


@dataclasses.dataclass(frozen=True)
class Subject:
    """Trained with Adam at a rate of 0.003, with `changes`, against the L-infinity budget."""

    load: Callable
    linf: float
    l2: float
    changes: dict

    @property
    def threats(self):
        return {
            f"L∞ {self.linf:.3g}": {"norm": "linf", "epsilon": self.linf},
            f"L2 {self.l2:g}": {"norm": "l2", "epsilon": self.l2},
        }


SUBJECTS = {
    "pgd": Subject(fashion, 0.1, 1.0, {"method": "pgd"}),
    "swat": Subject(fashion, 0.1, 1.0, {}),
    "collapsed": Subject(fashion, 0.1, 1.0, {"method": "swat-paper"}),
    "resnet": Subject(colour, 8 / 255, 0.5, {"network": "resnet-20", "epochs": 4}),
    "hundred": Subject(pairs, 0.1, 1.0, {"epochs": 5}),
}


def trained(name, options):
    """The `.keras` file of a subject, which is trained once."""
    subject = SUBJECTS[name]
    data = subject.load(options)
    path = side_by_side.CACHE / f"{name}-{len(data.train[1])}.keras"
    if not path.exists():
        preset = swat_tf.presets.default(data, subject.linf).replace(
            optimizer=swat_tf.presets.WarmCosineAdam(0.003), **subject.changes
        )
        model = preset.build_model(data, seed=0)
        preset.fit(model, *data.train, verbose=0)
        path.parent.mkdir(exist_ok=True)
        model.classifier.save(path)
    return path
