"""One data set, preset and budget, and the models trained under them."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

import swat_tf
from studies.budgets import Budget
from studies.subject import Subject
from swat_tf.data import Split, subsample
from swat_tf.experiments.comparing import RUNS
from swat_tf.experiments.setup import Setup
from swat_tf.methods import Method
from swat_tf.presets import Preset
from swat_tf.results.comparison import Run
from swat_tf.storage import fingerprint

# Longer than the default, which was chosen with Muon: the studies train with Adam and SGD.
WARMUP = 0.2


class Entry(NamedTuple):
    """A method, under a paper's name for it."""

    label: str
    method: Method


@dataclasses.dataclass
class Study:
    """Studies with one `folder` share every model whose method and length are the same.

    Attributes:
        setup: The data, and the recipe as it is run.
        published: The preset before the budget or any option changed it.
        source: What to call the data.
        methods: The names of the methods to train, in place of the paper's.
        failures: The runs that failed so far.
    """

    setup: Setup
    published: Preset
    budget: Budget
    source: str
    folder: Path
    seed: int = 0
    methods: Sequence[str] | None = None
    strategy: tf.distribute.Strategy | None = None
    failures: list[Run] = dataclasses.field(default_factory=list)

    @property
    def preset(self) -> Preset:
        return self.setup.preset

    @property
    def warmup(self) -> float:
        """Every method's. Without one, the small CNN can settle on one class under any strong attack."""
        return WARMUP if self.budget.small else self.preset.method_options.get("warmup", WARMUP)

    @property
    def test(self) -> Split:
        return self.setup.data.evaluation

    def sample(self, count: int | None) -> Split:
        """The examples that `compare` takes for this count. A smaller sample lies within a larger one."""
        return subsample(self.test, count)

    def allowed(self, epsilons: Sequence[float] | np.ndarray) -> list[float]:
        """The budgets that are narrower than the input range."""
        bounds = self.setup.data.bounds
        return [round(float(each), 12) for each in epsilons if not bounds or each < bounds[1] - bounds[0]]

    def chosen(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """The paper's methods that this study trains. Any other name is one of the library's methods."""
        names = self.methods or [name for name in entries if name in (self.budget.methods or entries)]
        return {name: entries.get(name) or Entry(f"`{name}`", swat_tf.methods.get(name)) for name in names}

    def train(self, entries: Mapping[str, Entry]) -> dict[str, Subject]:
        """Trains and attacks with `compare` what isn't in the folder yet. Leaves out the runs that fail."""
        subjects: dict[str, Subject] = {}
        for epochs in sorted({self._epochs(method) for _, method in entries.values()}):
            group = {name: each for name, each in entries.items() if self._epochs(each.method) == epochs}
            folder = self.folder / "models" / f"{epochs}-epochs"
            runs = self._compare(dict(group.values()), epochs, folder)
            for (name, (_, method)), run in zip(group.items(), runs, strict=True):
                if run.measurement is None:
                    self.failures.append(run)
                    continue
                (place,) = (folder / RUNS).glob(f"*-{fingerprint.of_config(method)[:12]}/seed-{self.seed}")
                length = run.epochs * (method.replays or 1)
                shape = self.setup.data.input_shape
                subjects[name] = Subject(run.method, length, run.measurement, place, shape)
        if not subjects:
            raise RuntimeError(f"No method could be trained. {self.failures[0]}")
        return {name: subjects[name] for name in entries if name in subjects}

    def _epochs(self, method: Method) -> int:
        multi_step = getattr(method.attack_in_force, "multi_step", False)
        return (self.budget.pgd_epochs if multi_step else self.budget.epochs) or self.preset.epochs

    def _compare(self, methods: dict[str, Method], epochs: int, folder: Path) -> list[Run]:
        data = self.setup.data
        assert data.train
        return swat_tf.compare(
            self.setup.build_classifier,
            *data.train,
            test_data=self.test,
            methods=methods,
            preset=self.preset,
            epochs=epochs,
            seed=self.seed,
            attacks=self.budget.suite,
            curve=False,
            max_examples=self.budget.test_examples,
            bounds=data.bounds,
            class_names=data.class_names,
            strategy=self.strategy,
            directory=folder,
            export_models=True,
        ).records
