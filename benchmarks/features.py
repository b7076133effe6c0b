"""Times the other features, each beside a floor, and prints a Markdown table.

    python benchmarks/features.py [loading] [fitting] [methods] [attacking] [exporting] ...

The inputs are made here: a table of 30 columns, and Fashion-MNIST tinted and enlarged to colour images. Times
include tracing unless a row says otherwise. Jobs that take seconds run once, whatever --rounds is. Robust
accuracy is under `quick`, at L∞ 0.1 on the table and 8/255 on the images.
"""

import copy
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import side_by_side
import tensorflow as tf
from commands import run, serving
from PIL import Image
from side_by_side import compare, timed

import swat_tf


def contender(function, *arguments, describe=lambda _: "", **options):
    def timed_call():
        seconds, result = timed(function, *arguments, **options)
        return seconds, describe(result)

    return timed_call


def robustness(result):
    return f"robust {result.robust_accuracy:.1%}"


class Subject:
    """Examples, their threat, and a network that is trained briefly when first asked for."""

    def __init__(self, name, x, y, network, **threat):
        self.name, self.x, self.y, self.threat = name, x.astype("float32"), y, threat
        self.network = functools.partial(network, x.shape[1:], 10)

    def wrapped(self, method="swat"):
        keras.utils.set_random_seed(0)
        model = swat_tf.AdversarialModel(self.network(), method=method, seed=0, **self.threat)
        model.compile("adam")
        return model

    def held_out(self, count):
        return self.x[-count:], self.y[-count:]

    @functools.cached_property
    def trained(self):
        model = self.wrapped("fast")
        model.fit(self.x[:6400], self.y[:6400], batch_size=64, verbose=0)
        return model

    def copy(self):
        """The trained network as a new object, so that nothing is traced yet."""
        network = self.network()
        network.set_weights(self.trained.classifier.get_weights())
        return network


class Bench:
    def __init__(self, options, folder):
        self.rounds, self.folder, self.rng = options.rounds, folder, np.random.default_rng(0)
        grey, y = swat_tf.data.load(options.data, test_only=True).evaluation
        tints = self.rng.uniform(0.5, 1, (len(y), 1, 1, 3))
        x = tf.image.resize(grey * tints, (32, 32)).numpy().clip(0, 1)
        self.images = Subject("CNN, 32×32×3", x, y, swat_tf.networks.small_cnn, epsilon=8 / 255)
        y = self.rng.integers(10, size=100_000)
        x = self.rng.normal(size=(10, 30))[y] / 2 + self.rng.normal(size=(len(y), 30))
        self.table = Subject("MLP, table", x, y, swat_tf.networks.mlp, epsilon=0.1, bounds=None)

    def image_folder(self, count, size):
        """JPEGs with some noise in them, which a photograph has too."""
        folder = self.folder / f"images-{size[0]}"
        noise = self.rng.integers(16, size=(*size[::-1], 3), dtype="uint8")
        for number, (x, label) in enumerate(zip(*self.images.held_out(count), strict=True)):
            (folder / str(label)).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray((239 * x).astype("uint8")).resize(size, Image.Resampling.NEAREST)
            Image.fromarray(np.asarray(image) + noise).save(folder / f"{label}/{number}.jpg", quality=90)
        return folder

    def sheet(self, count):
        path = self.folder / f"table-{count}.csv"
        x, y = self.table.held_out(count)
        pd.DataFrame(x).add_prefix("f").assign(label=y).round(4).to_csv(path, index=False)
        return path


def loading(bench):
    def by_pillow(folder, size):
        images = (Image.open(path).convert("RGB") for path in sorted(folder.glob("*/*.jpg")))
        return np.stack([image.resize(size, Image.Resampling.BILINEAR) for image in images]) / np.float32(255)

    def against(job, floor, read, source, **options):
        def ours():
            return swat_tf.data.load(source, **options).train[0]

        sides = {floor: functools.partial(read, source), "`data.load`": ours}
        runs = {
            name: contender(side, describe=lambda x: f"mean {x.mean():.5f}") for name, side in sides.items()
        }
        compare(job, runs, bench.rounds)

    for count, size, wanted in [(3000, (32, 32), (32, 32)), (50, (2048, 1536), (96, 96))]:
        read, folder = functools.partial(by_pillow, size=wanted), bench.image_folder(count, size)
        against(f"{count:,} JPEGs of {size[0]}×{size[1]}", "Pillow", read, folder, image_shape=wanted)
    against(
        "CSV, 100,000 rows",
        "pandas",
        lambda path: pd.read_csv(path).drop(columns="label").to_numpy("float32"),
        bench.sheet(100_000),
    )
    x, y = (np.concatenate([part] * 3) for part in ((255 * bench.images.x).astype("uint8"), bench.images.y))
    np.savez(path := bench.folder / "images.npz", x=x, y=y)
    against(f"`.npz`, {len(x):,} images", "NumPy", lambda path: np.load(path)["x"] / np.float32(255), path)


def _epoch(model, x, y, batch_size):
    """A contender that goes on training `model`, which is traced first."""
    fit = functools.partial(model.fit, batch_size=batch_size, verbose=0)
    tracing, _ = timed(fit, x[:batch_size], y[:batch_size])
    return contender(
        fit, x, y, describe=lambda done: f"loss {done.history['loss'][-1]:.2f}; tracing {tracing:.1f} s more"
    )


def fitting(bench):
    """With one attack step, `swat` does nearly three times the arithmetic of stock `fit`."""
    for subject, size, steps in [
        (bench.table, 32, 200),
        (bench.table, 1024, 50),
        (bench.images, 32, 100),
        (bench.images, 1024, 6),
    ]:
        stock, examples = subject.network(), subject.held_out(size * steps)
        stock.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
        models = {"stock Keras `fit`": stock, "`fit`, `swat`": subject.wrapped()}
        contenders = {name: _epoch(model, *examples, size) for name, model in models.items()}
        compare(f"{subject.name}, {steps} batches of {size:,}", contenders, bench.rounds)


def methods(bench):
    """The paper's recipes are `swat` with other settings, and `training.py` times one."""
    names = [
        "natural",
        *(name for name in swat_tf.methods.NAMES if name != "natural" and "paper" not in name),
    ]
    examples = bench.images.held_out(20 * 64)
    contenders = {f"`{name}`": _epoch(bench.images.wrapped(name), *examples, 64) for name in names}
    compare(f"{bench.images.name}, 20 batches of 64", contenders, bench.rounds)


def attacking(bench):
    for subject, count in [(bench.table, 2000), (bench.images, 200)]:
        x, y = subject.held_out(count)
        quick = functools.partial(
            contender, swat_tf.evaluate, attacks="quick", describe=robustness, **subject.threat
        )
        contenders = {
            "arrays": quick(subject.copy(), x, y),
            "`tf.data`": quick(subject.copy(), tf.data.Dataset.from_tensor_slices((x, y)).batch(32)),
            "`batch_size=32`": quick(subject.copy(), x, y, batch_size=32),
            "`batch_size=1024`": quick(subject.copy(), x, y, batch_size=1024),
            "an export": quick(swat_tf.export(subject.trained, bench.folder / "attacked"), x, y),
        }
        compare(f"`quick`, {subject.name}, {count:,} examples", contenders, 1)


def measuring(bench):
    """`evaluation.py` times these on images, beside their peers."""
    subject = bench.table
    x, y = subject.held_out(200)

    def job(function, describe, **options):
        return contender(function, subject.copy(), x, y, bounds=None, describe=describe, **options)

    def distortion(attack):
        return job(swat_tf.minimal_distortion, lambda result: f"L2 {result.l2:.3f}", attack=attack)

    contenders = {
        "`quick`": job(swat_tf.evaluate, robustness, epsilon=0.1, attacks="quick"),
        "`standard`": job(swat_tf.evaluate, robustness, epsilon=0.1),
        "curve, 10 epsilons to 0.2": job(
            swat_tf.accuracy_curve, lambda result: f"AUAC {result.auac:.1%}", epsilons=np.arange(1, 11) / 50
        ),
        "DeepFool": distortion("deepfool"),
        "C&W": distortion("cw"),
        "`certify`, 2,000 draws": job(
            swat_tf.certify, lambda result: f"mean radius {result.mean_radius:.3f}", sigma=0.25, draws=2000
        ),
    }
    compare(f"{subject.name}, {len(x)} examples", contenders, 1)


def exporting(bench):
    for name, rounds in [("small-cnn", bench.rounds), ("resnet-20", 1)]:

        def export(function, name=name):
            network = swat_tf.networks.build(name, (32, 32, 3), 10)
            return timed(function, network, tempfile.mkdtemp(dir=bench.folder))[0], ""

        contenders = {
            "Keras `export`": lambda: export(functools.partial(keras.Model.export, verbose=False)),
            "`export`": lambda: export(swat_tf.export),
        }
        compare(f"Export, `{name}`", contenders, rounds)


def served(bench):
    """`serving.py` times whole evaluations, and many clients at once."""
    subject, folder = bench.images, bench.folder / "served"
    path = swat_tf.export(subject.trained, folder)

    def predict(classifier, x, size):
        return np.concatenate([classifier.logits(tf.constant(part)) for part in np.split(x, len(x) // size)])

    x, y = subject.held_out(2048)
    with serving(folder) as (_, rest, over_grpc):
        places = {"the export, locally": path, "gRPC": over_grpc, "REST": rest}
        classifiers = {name: swat_tf.classifiers.load(place) for name, place in places.items()}
        for classifier in classifiers.values():
            classifier.prepare(x.shape[1:])
            predict(classifier, x[:32], 32)
        for size in (32, 1024):
            contenders = {
                name: contender(
                    predict, each, x, size, describe=lambda z: f"clean {np.mean(z.argmax(1) == y):.1%}"
                )
                for name, each in classifiers.items()
            }
            compare(f"Logits of {len(x):,} colour images, {size:,} a call", contenders, bench.rounds)


def reporting(bench):
    subject, path = bench.images, bench.folder / "result.json"
    seconds, result = timed(
        swat_tf.evaluate, subject.copy(), *subject.held_out(500), attacks="quick", **subject.threat
    )
    size = {"describe": lambda file: f"{file.stat().st_size >> 10} kB"}
    contenders = {
        "the evaluation itself": lambda: (seconds, robustness(result)),
        "`report.write`": contender(
            swat_tf.report.write, bench.folder / "a.html", result, gallery=True, **size
        ),
    }
    compare("Report on 500 images", contenders, bench.rounds)

    rows = np.arange(1_000_000)
    columns = ("indices", "correct", "robust", "predictions", "adversarial_predictions")
    columns = {name: np.resize(getattr(result, name), len(rows)) for name in columns}
    large = copy.replace(result, labels=rows % 1000, clean_logits=None, **columns)
    contenders = {
        "`json.dumps` of its columns": contender(
            lambda: json.dumps([column.tolist() for column in (large.labels, *columns.values())])
        ),
        "`save`": contender(large.save, path),
        "`results.load`": contender(swat_tf.results.load, path),
        "printing": contender(repr, large),
        "`report.write`": contender(swat_tf.report.write, bench.folder / "b.html", large, **size),
    }
    compare("A result of a million examples and 1,000 classes", contenders, bench.rounds)


def searching(bench):
    """The floor trains and attacks two models and keeps nothing. `search.py` runs longer searches."""
    subject = bench.table
    train, test = (subject.x[:12_800], subject.y[:12_800]), subject.held_out(500)

    def by_hand():
        for model in (subject.wrapped(), subject.wrapped()):
            model.fit(*train, batch_size=128, verbose=0)
            result = swat_tf.evaluate(model, *test, attacks="quick", **subject.threat)
        return result

    def job(function, describe, **options):
        options |= {"epochs": 1, "attacks": "quick", "verbose": False, **subject.threat}
        folder = bench.folder / function.__name__
        return contender(function, subject.network, *train, directory=folder, describe=describe, **options)

    def best(table):
        return f"best robust {table['robust_accuracy'].max():.1%}"

    contenders = {
        "`fit` and `evaluate`": contender(by_hand, describe=robustness),
        "`tune`": job(swat_tf.tune, lambda done: best(done.trials), max_trials=2, validation_data=test),
        "`compare`": job(
            swat_tf.compare,
            lambda done: best(done.runs),
            methods=["swat"],
            seeds=2,
            test_data=test,
            curve=False,
        ),
    }
    compare(f"Two runs of 100 steps, {subject.name}", contenders, 1)


def commands(bench):
    """The inputs are small, so this shows what each command costs whatever its input."""
    model, data = bench.folder / "trained", ("--data", bench.sheet(1000))
    recipe = (*data, "--epsilon", 0.1, "--epochs", 1, "--attacks", "quick", "--output")
    lines = {
        "`train`": ("train", *recipe, model),
        "`evaluate --report`": ("evaluate", model, *data, "--attacks=quick", f"--report={model}.html"),
        "`certify`": ("certify", model, *data, "--sigma=0.25", "--draws=1000", "--max-examples=100"),
        "`tune`, one trial": ("tune", *recipe, bench.folder / "tuned", "--max-trials", 1),
        "`compare`, one method": ("compare", *recipe, bench.folder / "compared", "--methods", "swat"),
    }

    def until_listening():
        with serving(model):
            pass

    floor = contender(subprocess.run, [sys.executable, "-c", "import keras"], check=True, capture_output=True)
    contenders = {"`import keras`": floor}
    contenders |= {name: contender(run, *line) for name, line in lines.items()}
    contenders["`serve`, start and stop"] = contender(until_listening)
    compare("Commands, on a CSV of 1,000 rows", contenders, 1)


if __name__ == "__main__":
    jobs = [loading, fitting, methods, attacking, measuring, exporting, served, reporting, searching]
    options, jobs = side_by_side.chosen(side_by_side.parser(__doc__), [*jobs, commands])
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        print(side_by_side.HEADER, flush=True)
        for job in jobs:
            job(bench)
