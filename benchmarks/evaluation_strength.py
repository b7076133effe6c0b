"""Measures how strong the attacks are, for the tables of docs/evaluation.md. It times nothing.

python benchmarks/evaluation_strength.py [JOB ...]
"""

import tempfile

import evaluation_bench
import keras
import tensorflow as tf

import swat_tf
from swat_tf.attacks import APGD, EAD, FAB, CarliniWagner, DeepFool, ShrinkingPGD, Square

HEADER = "| Model | Test | Attack | Result |\n|---|---|---|---|"


def report(bench, test, attack, result):
    print(f"| `{bench.name}` | {test} | {attack} | {result} |", flush=True)


def by_attack(result):
    return ", ".join(f"{name} {value:.1%}" for name, value in result.accuracy_by_attack.items())


def suites(bench):
    """Robust accuracy under our suites and the reference AutoAttack."""
    for test, threat in bench.subject.threats.items():
        for name, run in bench.suites(**threat).items():
            report(bench, test, name, run()[1])


def distortion(bench):
    """Mean distortion beside Foolbox's."""
    count = len(bench.x) // 10
    for attack in (CarliniWagner(), EAD(), DeepFool()):
        for name, run in bench.distortion(attack, count).items():
            report(bench, f"{attack.name}, {count} images", name, run()[1])


def giving_up(bench):
    """What each attack, run alone, loses by giving up on hopeless runs."""
    for test, threat in bench.subject.threats.items():
        for give_up in (False, True):
            attacks = [APGD(), APGD(targets=9), ShrinkingPGD(60, targets=9), FAB(), Square()]
            for attack in attacks:
                attack.give_up = give_up
            result = swat_tf.evaluate(bench.load(), bench.x, bench.y, attacks=attacks, **threat)
            summary = f"together {result.robust_accuracy:.1%}; {by_attack(result)}"
            report(bench, test, "giving up" if give_up else "to the end", summary)


def masking(bench):
    """What a model gains by hiding its gradients, live and exported."""
    fronts = {"plain": tf.identity, "rounding": lambda x: tf.round(255 * x) / 255, "stop": tf.stop_gradient}
    examples, epsilon = (bench.x, bench.y), bench.subject.linf
    for name, front in fronts.items():
        live = keras.Sequential([keras.Input(bench.x.shape[1:]), keras.layers.Lambda(front), bench.load()])
        with tempfile.TemporaryDirectory() as folder:
            for form, model in {"live": live, "exported": swat_tf.export(live, folder)}.items():
                results = {
                    suite: swat_tf.evaluate(model, *examples, epsilon=epsilon, attacks=suite)
                    for suite in ("standard", "quick")
                }
                results["curve"] = swat_tf.accuracy_curve(model, *examples, epsilons=[epsilon])
                for attack, result in results.items():
                    doubts = ", ".join(result.doubts) or "no doubt"
                    report(bench, f"{name}, {form}", attack, f"{result.robust.mean():.1%}; {doubts}")


def memory(bench):
    """Peak memory in a loop over epsilons. It runs first, as the peak never falls."""
    model = bench.load()
    for number in range(1, 31):
        swat_tf.evaluate(model, bench.x, bench.y, epsilon=0.005 * number, attacks="quick")
        if number % 10 == 0:
            report(bench, f"after {number} epsilons", "quick", evaluation_bench.peak_memory())


if __name__ == "__main__":
    evaluation_bench.main(__doc__, HEADER, (memory, suites, distortion, giving_up, masking), ["pgd", "swat"])
