"""What the two benchmarks of evaluation share: a trained model, its images and the contenders."""

import functools
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import keras
import numpy as np
import side_by_side
import subjects
from peer import Peer

import swat_tf

FOOLBOX_NAMES = {"cw": "L2CarliniWagnerAttack", "ead": "EADAttack", "deepfool": "L2DeepFoolAttack"}


class Bench:
    """One trained model and the first test images. Each contender returns seconds and a line of text."""

    def __init__(self, name, options, peer):
        self.name, self.subject, self.options, self.peer = name, subjects.SUBJECTS[name], options, peer
        # In this process, loading the training set would raise the peak memory and so hide any growth.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            self.path = apart.submit(subjects.trained, name, options).result()
        self.test = self.subject.load(options, test_only=True).evaluation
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


def main(description, header, jobs, models):
    """Runs the jobs that the command line names, or all, on each of the models."""
    parser = side_by_side.parser(description)
    parser.add_argument("--models", nargs="+", default=models, choices=subjects.SUBJECTS)
    parser.add_argument("--examples", type=int, default=500)
    options, named = side_by_side.chosen(parser, jobs)
    with Peer(options.peers) as peer:
        benches = [Bench(name, options, peer) for name in options.models]
        print(header)
        for job in sorted(named, key=jobs.index):  # Those that read the peak of memory come first.
            for bench in benches:
                job(bench)
