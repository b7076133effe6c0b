"""Trains methods with the default recipe, and reports their accuracy under `quick` and their training time.

The methods take turns epoch by epoch, so that other load on the machine slows them alike.
"""

import argparse
import copy
import os
import time
import warnings
from fractions import Fraction

import keras
import numpy as np

import swat_tf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=os.environ.get("BENCH_DATA", "fashion-mnist"))
parser.add_argument("--epsilon", type=lambda text: float(Fraction(text)), default=0.1)
parser.add_argument("--methods", nargs="+", default=["swat", "pgd"], help="NAME, NAME:EPOCHS or 'all'")
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--train-examples", type=int)
parser.add_argument("--test-examples", type=int, default=2000)
parser.add_argument("--constant-rate", type=float, help="plain Adam at this rate, with no schedule")
options = parser.parse_args()

data = swat_tf.data.load(options.data)
data = copy.replace(data, train=swat_tf.data.subsample(data.train, options.train_examples))
x_test, y_test = (part[: options.test_examples] for part in data.test)
if len(set(y_test)) < len(set(data.test[1])):
    parser.error("The first test examples lack a class. Raise --test-examples.")
names = swat_tf.methods.NAMES if options.methods == ["all"] else options.methods


def recipe(name):
    method, _, epochs = name.partition(":")
    default = swat_tf.presets.default(data, options.epsilon)
    return default.replace(method=method, epochs=int(epochs or options.epochs))


presets = {name: recipe(name) for name in names}


def build(preset, seed):
    model = preset.build_model(data, seed=seed)
    if options.constant_rate:
        model.compile(keras.optimizers.Adam(options.constant_rate))
    # The warm-up that one `fit` over all epochs would plan.
    model.progress.plan_run(model.method.warmup, preset.epochs, -(-len(data.train[1]) // preset.batch_size))
    return model


rows = {name: [] for name in names}
for seed in options.seeds:
    models = {name: build(preset, seed) for name, preset in presets.items()}
    seconds, warned = dict.fromkeys(names, 0.0), set()
    for epoch in range(max(preset.epochs for preset in presets.values())):
        for name, preset in presets.items():
            if epoch >= preset.epochs:
                continue
            start = time.perf_counter()
            with warnings.catch_warnings(record=True) as caught:
                preset.fit(models[name], *data.train, initial_epoch=epoch, epochs=epoch + 1, verbose=0)
            seconds[name] += time.perf_counter() - start
            warned |= {name for warning in caught if warning.category is swat_tf.CollapseWarning}
    for name, model in models.items():
        result = swat_tf.evaluate(model, x_test, y_test, epsilon=options.epsilon, attacks="quick", seed=0)
        accuracies = result.clean_accuracy, result.accuracy_by_attack["fgsm"], result.robust_accuracy
        rows[name].append([*(100 * accuracy for accuracy in accuracies), seconds[name]])
        steps = f", {int(model.guard.steps)} attack steps" if model.guard.adapts else ""
        line = "{:16} seed {}: clean {:.2f}, FGSM {:.2f}, robust {:.2f}, {:.0f} s".format(
            name, seed, *rows[name][-1]
        )
        doubts = ["fit warned of collapse"] * (name in warned) + [each.code for each in result.warnings]
        print(line + steps, *doubts, sep=", ", flush=True)
if len(options.seeds) > 1:
    for name in names:
        print(
            "{:16} mean:   clean {:.2f}, FGSM {:.2f}, robust {:.2f}, {:.0f} s".format(
                name, *np.mean(rows[name], 0)
            )
        )
