"""Times evaluation beside its peers, on the same weights and images, with each side's strength.

    python benchmarks/evaluation.py [JOB ...]

Our times include tracing, except in `scaling`. The peers get PyTorch's faster memory format, channels last.
"""

import functools
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import side_by_side  # isort: skip (it turns oneDNN on, which must come before TensorFlow)

import keras
import numpy as np
import tensorflow as tf

import swat_tf
from swat_tf.attacks import EAD, PGD, CarliniWagner

EPSILON = 0.1
FOOLBOX_NAMES = {"cw": "L2CarliniWagnerAttack", "ead": "EADAttack", "deepfool": "L2DeepFoolAttack"}


class Bench:
    """One trained model and the first test images. Each contender returns seconds and a line of text."""

    def __init__(self, method, options, peer):
        self.method, self.options, self.peer = method, options, peer
        # In this process, loading the training set would raise the peak memory and so hide any growth.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            self.path = apart.submit(side_by_side.robust_model, method, options.data).result()
        self.test = swat_tf.data.load(options.data, test_only=True).evaluation
        self.x, self.y = (values[: options.examples] for values in self.test)

    def load(self):
        """A new object each time, so that nothing is traced yet."""
        return keras.saving.load_model(self.path, compile=False)

    def ours(self, function, describe, *examples, **settings):
        seconds, result = side_by_side.timed(function, self.load(), *examples, **settings)
        return seconds, describe(result)

    def theirs(self, function, describe, x, y, **settings):
        name = f"evaluation_peers.{function}"
        found = self.peer.call(name, model=self.load(), channels_last=True, x=x, y=y, **settings)
        return found["seconds"], describe(found)

    def suites(self, **threat):
        """The reference AutoAttack and our two suites."""

        def reference():
            return self.theirs("autoattack", lambda f: f"{f['robust'].mean():.1%}", self.x, self.y, **threat)

        def ours(suite):
            return self.ours(swat_tf.evaluate, robust_accuracy, self.x, self.y, attacks=suite, **threat)

        return {"pyautoattack": reference} | {s: functools.partial(ours, s) for s in ("standard", "quick")}

    def distortion(self, attack, count):
        """Foolbox and `attack` at the same settings, on the first correctly classified images."""
        rows = np.flatnonzero(np.argmax(self.load()(self.x), axis=1) == self.y)[:count]
        x, y = self.x[rows], self.y[rows]

        def describe(found, success):
            moves = (found - x)[success].reshape(success.sum(), -1)
            means = [np.linalg.norm(moves, order, axis=1).mean() for order in (1, 2, np.inf)]
            return "L1 {:.2f}, L2 {:.3f}, L∞ {:.3f}, success {:.0%}".format(*means, success.mean())

        settings = {"name": FOOLBOX_NAMES[attack.name], "steps": attack.steps}
        return {
            "Foolbox": lambda: self.theirs(
                "with_foolbox", lambda f: describe(f["x"], ~f["robust"][0]), x, y, **settings
            ),
            "swat-tf": lambda: self.ours(
                swat_tf.minimal_distortion,
                lambda result: describe(result.adversarial_examples, result.success),
                x,
                y,
                attack=attack,
            ),
        }

    def compare(self, job, contenders):
        side_by_side.compare(job, contenders, self.options.rounds)


def robust_accuracy(result):
    return f"{result.robust_accuracy:.1%}"


def peak_memory():
    unit = 1 if sys.platform == "darwin" else 2**10
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit // 2**20} MB"


def scaling(bench):
    """One round, and before any other job: a process's peak memory never falls."""
    model, dataset = bench.load(), tf.data.Dataset.from_tensor_slices(bench.test)

    def run(count):
        settings = {"epsilon": EPSILON, "attacks": "quick", "keep_examples": False}
        examples = dataset.take(count).batch(100)
        seconds, result = side_by_side.timed(swat_tf.evaluate, model, examples, **settings)
        return seconds, f"{robust_accuracy(result)}, peak memory {peak_memory()}"

    counts = [min(factor * len(bench.x), len(bench.test[0])) for factor in (2, 20)]
    run(counts[0])
    contenders = {f"{count:,} images": functools.partial(run, count) for count in counts}
    side_by_side.compare("`quick` from `tf.data`, no examples kept", contenders, 1)


def suites(bench):
    job = f"Robust accuracy, {len(bench.x)} images, L∞ {EPSILON}"
    bench.compare(job, bench.suites(norm="linf", epsilon=EPSILON))


def curve(bench):
    epsilons = [0.02 * step for step in range(1, 11)]

    def describe(accuracies):
        return f"{np.mean(accuracies):.1%} on average, {accuracies[-1]:.1%} at 0.2"

    def foolbox():
        settings = {"name": "LinfPGD", "epsilons": epsilons}
        return bench.theirs("with_foolbox", lambda f: describe(f["robust"].mean(1)), *examples, **settings)

    def ours(attacks):
        settings = {"epsilons": epsilons, "attacks": attacks}
        return bench.ours(swat_tf.accuracy_curve, lambda c: describe(c.accuracies), *examples, **settings)

    examples = bench.x, bench.y
    contenders = {
        "Foolbox PGD-40": foolbox,
        "PGD-40": lambda: ours([PGD(40)]),
        "quick (the default)": lambda: ours("quick"),
    }
    bench.compare(f"Curve, {len(bench.x)} images, 10 L∞ budgets to 0.2", contenders)


def distortion(bench):
    count = len(bench.x) // 5
    for name, attack in (("C&W", CarliniWagner()), ("C&W", CarliniWagner(200)), ("EAD", EAD())):
        bench.compare(f"{name}, 9 × {attack.steps:,} steps, {count} images", bench.distortion(attack, count))


def certify(bench, count=16, draws=100_000):
    def bare(model):
        forward, batch = tf.function(model), tf.constant(np.resize(x, (500, *x.shape[1:])))
        for _ in range(count * draws // len(batch)):
            forward(batch)

    def radius(result):
        return f"mean radius {result.mean_radius:.3f}"

    x, y = bench.x[:count], bench.y[:count]
    contenders = {
        "bare forward passes": lambda: bench.ours(bare, lambda _: ""),
        "certify": lambda: bench.ours(swat_tf.certify, radius, x, y, sigma=0.25, draws=draws),
    }
    bench.compare(f"Certificates, {count} images, {draws:,} draws", contenders)


def main(description, header, jobs, methods):
    """Runs the jobs that the command line names, or all, on the model of each training method."""
    parser = side_by_side.parser(description)
    parser.add_argument("--methods", nargs="+", default=methods, help="how the small CNN is trained")
    parser.add_argument("--examples", type=int, default=500)
    options, named = side_by_side.chosen(parser, jobs)
    with side_by_side.Peer(options.peers) as peer:
        benches = [Bench(method, options, peer) for method in options.methods]
        print(header)
        for job in sorted(named, key=jobs.index):  # Those that read the peak of memory come first.
            for bench in benches:
                job(bench)


if __name__ == "__main__":
    main(__doc__, side_by_side.HEADER, (scaling, suites, curve, distortion, certify), ["pgd"])
