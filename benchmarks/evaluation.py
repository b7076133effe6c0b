"""Times evaluation beside its peers, on the same weights and images, with each side's strength.

    python benchmarks/evaluation.py [JOB ...]

Our times include tracing, except in `scaling`. The peers get PyTorch's faster memory format, channels last.
"""

import functools

import keras
import numpy as np
import side_by_side
import tensorflow as tf
from evaluation_bench import Bench, main, peak_memory, robust_accuracy

import swat_tf
from swat_tf.attacks import EAD, PGD, CarliniWagner

EPSILON = 0.1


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


def resnet(bench, robust=8):
    """One round. The reference's time goes to the images that it can't break, so their number is fixed."""
    bench, threat = Bench("resnet", bench.options, bench.peer), {"norm": "linf", "epsilon": 8 / 255}
    x, y = (values[: 20 * robust] for values in bench.test)
    standing = swat_tf.evaluate(bench.load(), x, y, attacks=[PGD(10)], **threat).robust
    count = np.searchsorted(np.cumsum(standing), robust) + 1
    bench.x, bench.y = x[:count], y[:count]
    job = f"Robust accuracy, ResNet-20, {len(bench.x)} images, L∞ 8/255"
    side_by_side.compare(job, bench.suites(**threat), 1)


def random_model(bench, noise=0.1):
    def ours(suite):
        add_noise = keras.layers.Lambda(lambda x: x + noise * tf.random.normal(tf.shape(x)))
        model = keras.Sequential([keras.Input(x.shape[1:]), add_noise, bench.load()])
        seconds, result = side_by_side.timed(swat_tf.evaluate, model, x, y, epsilon=EPSILON, attacks=suite)
        return seconds, robust_accuracy(result)

    def reference():
        settings = {"norm": "linf", "epsilon": EPSILON, "noise": noise}
        return bench.theirs("autoattack", lambda f: f"{f['robust'].mean():.1%}", x, y, **settings)

    x, y = (values[: len(bench.x) // 2] for values in (bench.x, bench.y))
    contenders = {suite: functools.partial(ours, suite) for suite in ("standard", "quick")}
    job = f"Behind noise of {noise}, {len(x)} images, L∞ {EPSILON}"
    bench.compare(job, {"pyautoattack, `rand`": reference} | contenders)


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


if __name__ == "__main__":
    jobs = (scaling, suites, resnet, random_model, curve, distortion, certify)
    main(__doc__, side_by_side.HEADER, jobs, ["pgd"])
