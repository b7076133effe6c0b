"""Times evaluation beside its peers, on the same weights and images, and prints each side's strength.

    python benchmarks/evaluation.py suites pgd.keras swat.keras --data fashion-mnist --peer-python PATH

Models are `.keras` files of `swat_tf.networks.small_cnn`. Our times include tracing. The peers are slow:
`--cache` keeps their output and time, and then the two sides no longer alternate.
"""

import argparse
import functools
import json
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import swat_tf  # isort: skip (it turns oneDNN on, which must come before TensorFlow)

import keras
import numpy as np
import tensorflow as tf

from swat_tf import data
from swat_tf.attacks import APGD, EAD, FAB, PGD, CarliniWagner, DeepFool, ShrinkingPGD, Square
from swat_tf.formats import fingerprint

EPSILONS = {"linf": 0.1, "l2": 1.0}
DISTORTIONS = {
    "cw": (CarliniWagner(200), {"name": "L2CarliniWagnerAttack", "steps": 200}),
    "ead": (EAD(1000), {"name": "EADAttack", "steps": 1000}),
    "deepfool": (DeepFool(), {"name": "L2DeepFoolAttack"}),
}


class Bench:
    def __init__(self, path, x, y, options):
        self.path, self.x, self.y, self.options = path, x, y, options
        self.model = keras.saving.load_model(path, compile=False)

    def peer(self, job, x, y, **settings):
        weights = self.model.get_weights()
        with tempfile.TemporaryDirectory() as scratch:
            folder = self.options.cache or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            output = folder / f"{fingerprint.of_arrays([job, json.dumps(settings), x, *weights])}.npz"
            if not output.exists():
                source, script = Path(scratch, "input.npz"), Path(__file__).with_name("evaluation_peers.py")
                np.savez(source, *weights, x=x, y=y, logits=self.model(x))
                command = [self.options.peer_python, script, source, output, job, json.dumps(settings)]
                subprocess.run(command, check=True)
            with np.load(output) as stored:
                return float(stored["seconds"]), dict(stored)

    def ours(self, function, *examples, **settings):
        model = keras.saving.load_model(self.path, compile=False)  # A new object, so nothing is traced yet.
        start = time.perf_counter()
        result = function(model, *examples, **settings)
        return time.perf_counter() - start, result

    def compare(self, title, sides):
        """`sides` maps a name to (run, describe). The first is the peer."""
        runs = [[run() for run, _ in sides.values()] for _ in range(self.options.repeats)]
        print(f"{self.path.stem}: {title}")
        baseline = statistics.median(run[0][0] for run in runs)
        for number, (name, (_, describe)) in enumerate(sides.items()):
            times = [run[number][0] for run in runs]
            median = statistics.median(times)
            timing = f"{median:6.1f} s ({min(times):.1f} to {max(times):.1f}) {baseline / median:5.2f}x"
            print(f"  {name:18} {timing}  {describe(runs[-1][number][1])}", flush=True)


def suites(bench):
    def describe(result):
        stages = ", ".join(f"{name} {value:.1%}" for name, value in result.accuracy_by_attack.items())
        codes = [warning.code for warning in result.warnings]
        return f"{result.robust_accuracy:.1%} (clean {result.clean_accuracy:.1%}, {stages}) {codes or ''}"

    for norm in bench.options.norms:
        threat = {"norm": norm, "epsilon": EPSILONS[norm]}
        peer = functools.partial(bench.peer, "autoattack", bench.x, bench.y, **threat)
        sides = {"pyautoattack": (peer, lambda found: f"{found['robust'].mean():.1%}")}
        for suite in ("standard", "quick"):
            run = functools.partial(bench.ours, swat_tf.evaluate, bench.x, bench.y, attacks=suite, **threat)
            sides[suite] = (run, describe)
        bench.compare(f"{len(bench.x)} images, {norm} {EPSILONS[norm]}", sides)


def patience(bench):
    """What giving up on hopeless runs saves and loses."""

    def run(give_up, **threat):
        attacks = [APGD(), APGD(targets=9), ShrinkingPGD(60, targets=9), FAB(), Square()]
        for attack in attacks:
            attack.give_up = give_up
        return bench.ours(swat_tf.evaluate, bench.x, bench.y, attacks=attacks, **threat)

    def describe(result):
        return ", ".join(f"{name} {value:.1%}" for name, value in result.accuracy_by_attack.items())

    for norm in bench.options.norms:
        threat = {"norm": norm, "epsilon": EPSILONS[norm]}
        runs = {"to the end": False, "giving up": True}
        sides = {name: (functools.partial(run, value, **threat), describe) for name, value in runs.items()}
        bench.compare(f"{len(bench.x)} images, {norm} {EPSILONS[norm]}, each attack alone", sides)


def curve(bench):
    epsilons = [0.02 * step for step in range(1, 11)]
    peer = functools.partial(bench.peer, "foolbox", bench.x, bench.y, name="LinfPGD", epsilons=epsilons)
    ours = functools.partial(bench.ours, swat_tf.accuracy_curve, bench.x, bench.y, epsilons=epsilons)

    def describe(accuracies):
        return " ".join(f"{100 * accuracy:.1f}" for accuracy in accuracies)

    sides = {
        "Foolbox PGD-40": (peer, lambda found: describe(found["robust"].mean(axis=1))),
        "PGD-40": (lambda: ours(attacks=[PGD(40)]), lambda result: describe(result.accuracies)),
        "quick (default)": (ours, lambda result: describe(result.accuracies)),
    }
    bench.compare(f"{len(bench.x)} images, linf 0.02 to 0.2", sides)


def distortion(bench):
    rows = np.flatnonzero(np.argmax(bench.model(bench.x), axis=1) == bench.y)[:100]
    x, y = bench.x[rows], bench.y[rows]

    def describe(found, success):
        moves = (found - x)[success].reshape(success.sum(), -1)
        means = [np.linalg.norm(moves, order, axis=1).mean() for order in (1, 2, np.inf)]
        return "L1 {:.3f}, L2 {:.4f}, Linf {:.4f}, success {:.0%}".format(*means, success.mean())

    for name, (attack, settings) in DISTORTIONS.items():
        peer = functools.partial(bench.peer, "foolbox", x, y, **settings)
        ours = functools.partial(bench.ours, swat_tf.minimal_distortion, x, y, attack=attack)
        sides = {
            "Foolbox": (peer, lambda found: describe(found["x"][0], ~found["robust"][0])),
            "swat-tf": (ours, lambda result: describe(result.adversarial_examples, result.success)),
        }
        bench.compare(f"{name}, {len(x)} images", sides)


def certify(bench, count=16, draws=100_000):
    def bare(model, x):
        forward, batch = tf.function(model), tf.constant(np.resize(x, (250, *x.shape[1:])))
        for _ in range(len(x) * draws // len(batch)):
            forward(batch)

    x, y = bench.x[:count], bench.y[:count]
    ours = functools.partial(bench.ours, swat_tf.certify, x, y, sigma=0.25, draws=draws)
    sides = {
        "bare forward passes": (functools.partial(bench.ours, bare, x), lambda _: ""),
        "certify": (ours, lambda result: f"mean radius {result.mean_radius:.3f}"),
    }
    bench.compare(f"{count} images, {draws:,} draws", sides)


def masking(bench):
    """How much a model gains under `standard` by hiding its gradients."""
    fronts = {
        "plain": tf.identity,
        "rounding": lambda x: tf.round(255 * x) / 255,
        "stop_gradient": tf.stop_gradient,
    }
    for norm in bench.options.norms:
        for name, front in fronts.items():
            model = keras.Sequential(
                [keras.Input(bench.x.shape[1:]), keras.layers.Lambda(front), bench.model]
            )
            result = swat_tf.evaluate(model, bench.x, bench.y, epsilon=EPSILONS[norm], norm=norm)
            codes = [warning.code for warning in result.warnings]
            print(f"{bench.path.stem}: {norm} {name}: {result.robust_accuracy:.1%} {codes}", flush=True)


def memory(bench):
    """Peak memory over 30 epsilons, and then over ever more examples from a dataset."""

    def report(label):
        print(f"{label}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB", flush=True)

    for number in range(1, 31):
        swat_tf.evaluate(bench.model, bench.x, bench.y, epsilon=0.005 * number, attacks="quick")
        if number == 1 or number % 10 == 0:
            report(f"after {number} epsilons")
    for count in (2000, 20_000):
        dataset = tf.data.Dataset.from_tensor_slices((bench.x, bench.y)).repeat().take(count).batch(100)
        swat_tf.evaluate(bench.model, dataset, epsilon=0.1, attacks=[PGD(5)], keep_examples=False)
        report(f"after {count:,} examples")


def main():
    jobs = {job.__name__: job for job in (memory, suites, curve, distortion, certify, patience, masking)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "job", choices=[*jobs, "speed"], help="speed is suites, curve, distortion and certify"
    )
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--data", default="fashion-mnist-sample", help="as for swat_tf.data.load")
    parser.add_argument("--peer-python", required=True, help="the Python that has requirements.txt installed")
    parser.add_argument("--examples", type=int, default=500)
    parser.add_argument("--skip", type=int, default=0, help="test images to pass over first")
    parser.add_argument("--norms", nargs="+", choices=EPSILONS, default=list(EPSILONS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cache", type=Path)
    options = parser.parse_args()
    rows = slice(options.skip, options.skip + options.examples)
    x, y = (values[rows] for values in data.load(options.data, test_only=True).evaluation)
    for path in options.models:
        for job in (suites, curve, distortion, certify) if options.job == "speed" else [jobs[options.job]]:
            job(Bench(path, x, y, options))


if __name__ == "__main__":
    main()
