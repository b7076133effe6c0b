"""Trains several methods on one network, data set and budget, and attacks them all alike."""

import collections
import contextlib
import copy
import dataclasses
import shutil
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from swat_tf.core.checks import whole_number
from swat_tf.core.configurable import constructor_arguments
from swat_tf.core.progress import Progress
from swat_tf.core.threat import Bounds
from swat_tf.data import Split, subsample
from swat_tf.evaluation import suites
from swat_tf.experiments import measuring
from swat_tf.experiments.experiment import Experiment, Runs, announce, as_pair, describe_failure, seed_of
from swat_tf.methods import Method
from swat_tf.presets import Preset
from swat_tf.results.comparison import Comparison, Run
from swat_tf.results.measurement import write_csv
from swat_tf.serving import export
from swat_tf.storage import fingerprint
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import RECORDED, Default, check_details
from swat_tf.storage.workspace import Workspace
from swat_tf.tf_compat import runtime
from swat_tf.training import CollapseWarning

DEFAULT_METHODS = ("swat", "sat", "pgd", "natural")
RESULT_FILE, TABLE_FILE, REPORT_FILE, RUNS = "comparison.json", "comparison.csv", "report.html", "runs"
_RECORD = "run.json"
_CURVE_MULTIPLES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0)

type Methods = Sequence[str | Method] | Mapping[str, str | Method]


@runtime.random_state_kept()
def compare(
    build_classifier: Callable[..., keras.Model],
    x: Any,
    y: Any = None,
    *,
    test_data: Any,
    epsilon: Any = None,
    methods: Methods = DEFAULT_METHODS,
    seeds: int | Sequence[int] = 1,
    seed: int | None = 0,
    attacks: suites.Attacks = "standard",
    curve: bool = True,
    epsilons: Sequence[float] | None = None,
    max_examples: int | None = None,
    directory: Location | None = None,
    export_models: bool = False,
    details: dict[str, Any] | None = None,
    verbose: bool = True,
    progress: Progress | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    preset: str | Preset | None = None,
    norm: str = "linf",
    bounds: Bounds | Default = RECORDED,
    target: str | int | None = None,
    threshold: float | None = None,
    class_names: Sequence[str] | None = None,
    strategy: tf.distribute.Strategy | None = None,
) -> Comparison:
    """Trains each method with each seed, and attacks every model on the same test examples.

    A seed gives all methods the same initial weights and the same batches. A run that fails is reported in
    the table, and the others go on.

    Args:
        build_classifier: Returns a new Keras classifier. If it takes `hp`, it gets the default values.
        x, y: The training examples, or one `tf.data.Dataset` of pairs, which is read into memory once.
        test_data: `(x, y)`, or such a dataset.
        epsilon: The budget for training and for the attacks, in the units of the input.
        methods: Names or `Method`s, or a dictionary from a label of your own to either.
        seeds: A list, or how many to take, counting from `seed`, which None draws afresh.
        attacks: As for `evaluate`. The curves use `"quick"` in place of `"standard"`.
        curve: Whether to measure curves and AUAC.
        epsilons: The curves' budgets. Defaults to the preset's, else from 0 to twice epsilon.
        max_examples: Attack a stratified sample of this many test examples.
        directory: Keeps the work, so that the same call goes on with it. Methods and seeds can be added.
        export_models: Also export each model there, recording `details`.
        verbose: Print a line for each run.
        progress: Called with (runs done, runs in all, label).
        epochs, batch_size, learning_rate, preset, norm, bounds, target, threshold, class_names, strategy: See
            `Experiment`.

    Example:
        result = swat_tf.compare(build, x, y, test_data=(x_test, y_test), epsilon=0.1, seeds=3)
        result.table.loc["swat", "robust_accuracy"]
    """
    if export_models and directory is None:
        raise ValueError("`export_models` needs a `directory` to write them in.")
    check_details(details)
    workspace = None if directory is None else Workspace.at(directory)
    experiment = Experiment(
        build_classifier,
        epsilon,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
        preset=preset,
        norm=norm,
        bounds=bounds,
        target=target,
        threshold=threshold,
        class_names=class_names,
        strategy=strategy,
        workspace=workspace,
    )
    labelled = _labelled(methods, workspace)
    recipes = {label: _recipe(experiment.preset, method, workspace) for label, method in labelled.items()}
    chosen_seeds = _seeds(seeds, seed_of(None, workspace) if seed is None else seed)
    plan = suites.requested(attacks)
    if epsilons is None and epsilon is None:
        epsilons = experiment.preset.test_epsilons
    grid = experiment.grid(epsilons, _CURVE_MULTIPLES) if curve else None
    (train, test), identity = experiment.read((x, y), as_pair("test_data", test_data))
    test = subsample(test, whole_number("max_examples", max_examples, or_none=True))
    identity |= {"attacks": suites.describe(plan), "epsilons": grid, "max_examples": max_examples}

    writes = (RESULT_FILE, TABLE_FILE, REPORT_FILE, RUNS)
    runner = _Runner(
        experiment, train, test, attacks, grid, workspace, (details or {}) if export_models else None
    )
    jobs = [(label, each) for each in chosen_seeds for label in recipes]
    runs: list[Run] = []
    meter = Runs(len(jobs), progress, verbose)
    with workspace.claimed("comparison", identity, writes) if workspace else contextlib.nullcontext():
        for label, each in jobs:
            reports = meter.begin(len(runs), f"{label}, seed {each}")
            with runtime.graphs_released():
                runs.append(runner.run(label, recipes[label], each, reports))
            if runs[-1].error:
                warnings.warn(str(runs[-1]), stacklevel=3)
            elif verbose:
                announce(runs[-1])
        result = Comparison(
            threat=experiment.threat,
            attacks=plan.suite,
            curve_attacks=suites.requested(measuring.curve_attacks(attacks)).suite,
            epsilons=grid,
            epochs=experiment.preset.epochs,
            training_examples=len(train[1]),
            num_examples=len(test[1]),
            records=sorted(runs, key=lambda run: list(recipes).index(run.method)),
        )
        if workspace:
            result.save(workspace.path / RESULT_FILE)
            write_csv(result.table, workspace.path / TABLE_FILE)
    return result


def _labelled(methods: Methods, workspace: Workspace | None = None) -> dict[str, str | Method]:
    """A name is its own label. An instance has its class's, with what tells it from others of that class."""
    if isinstance(methods, str | Method) or not methods:
        raise ValueError(f"`methods` must be a list of names or `Method`s. Received: {methods!r}.")
    if isinstance(methods, Mapping):
        return {str(label): method for label, method in methods.items()}
    labelled: dict[str, str | Method] = {}
    uses: collections.Counter[str] = collections.Counter()
    for method in methods:
        label = str(method)
        if isinstance(method, Method):
            kin = [_settings(other, workspace) for other in methods if type(other) is type(method)]
            settings = _settings(method, workspace)
            own = [f"{k}={v}" for k, v in settings.items() if any(each[k] != v for each in kin)]
            label = type(method).__name__ + (f"({', '.join(own)})" if own else "")
        uses[label] += 1
        labelled[label if uses[label] == 1 else f"{label} #{uses[label]}"] = method
    return labelled


def _settings(method: Any, workspace: Workspace | None) -> dict[str, str]:
    def shown(value: Any) -> str:
        # A default repr holds a memory address or a layer's running number.
        return type(value).__name__ if repr(value).startswith("<") else repr(value)

    settings = constructor_arguments(method, Method) | (method.defaults_of(workspace) if workspace else {})
    return {name: shown(value) for name, value in settings.items()}


def _recipe(preset: Preset, method: str | Method, workspace: Workspace | None) -> Preset:
    """A method that replays each batch gets as many weight updates as the others, to the next whole epoch."""
    recipe = preset.replace(method=method)
    recipe = recipe.as_begun_in(workspace) if workspace else recipe
    return recipe.replace(epochs=-(-recipe.epochs // (recipe.build_method().replays or 1)))


def _seeds(seeds: int | Sequence[int], first: int) -> list[int]:
    listed = seeds if hasattr(seeds, "__len__") else range(first, first + whole_number("seeds", seeds))
    chosen = [whole_number("seeds", each, minimum=0) for each in listed]  # type: ignore[union-attr]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"`seeds` must be a count, or a list of different seeds. Received: {seeds!r}.")
    return chosen


@dataclasses.dataclass
class _Runner:
    experiment: Experiment
    train: Split
    test: Split
    attacks: suites.Attacks
    epsilons: list[float] | None
    workspace: Workspace | None
    export_details: dict[str, Any] | None

    def run(self, label: str, recipe: Preset, seed: int, reports: keras.callbacks.Callback) -> Run:
        """The stored run, or a new one. A failure is not stored, so the next call tries again."""
        run, method = Run(method=label, seed=seed, epochs=recipe.epochs), recipe.build_method()
        # Named for what the method is, so that a changed method never gets an old result.
        name = f"{type(method).__name__}-{fingerprint.of_config(method)[:12]}"
        name += fingerprint.of_own_code(constructor_arguments(method, Method).values())
        place = Workspace(self.workspace.path / RUNS / name / f"seed-{seed}") if self.workspace else None
        # Once an attack has changed, the model that is already trained is attacked again.
        revision, stored = suites.revision(suites.requested(self.attacks)), None
        if place and (record := place.read(_RECORD, "comparison run")) and record.get("revision") == revision:
            stored = Run.from_dict(record | {"method": label})
        exported = place.path / "model" if place and self.export_details is not None else None
        is_to_export = exported is not None and not (exported / "1").exists()
        if stored and not is_to_export:
            return stored
        try:
            model, seconds = self._trained(recipe, seed, place, reports)
            if exported and is_to_export:
                export(model, exported, details=self.export_details)
            if stored:
                return stored
            scratch = place.path / "attacks" if place else None
            found = measuring.measure(
                model, self.test, self.experiment.axis, self.attacks, self.epsilons, scratch
            )
        except OSError:  # A full disk is no fault of the method's.
            raise
        except Exception as error:
            return copy.replace(run, error=describe_failure(error))
        run = copy.replace(run, training_seconds=seconds, measurement=found)
        if place:
            place.write(_RECORD, "comparison run", dataclasses.asdict(run) | {"revision": revision})
            shutil.rmtree(place.path / "attacks", ignore_errors=True)
        return run

    def _trained(
        self, recipe: Preset, seed: int, place: Workspace | None, reports: keras.callbacks.Callback
    ) -> tuple[keras.Model, float]:
        with self.experiment.scope():
            model = self.experiment.wrap(self.experiment.classifier(seed), recipe, seed)
            model.compile(
                optimizer=recipe.build_optimizer(len(self.train[1])), jit_compile=recipe.jit_compile
            )
        clock, folder = _Clock(place), place.path / "training" if place else None
        # The guard's last word goes into the table.
        with warnings.catch_warnings(action="ignore", category=CollapseWarning):
            recipe.fit(model, *self.train, verbose=0, callbacks=[clock, reports], directory=folder)
        return model, sum(clock.seconds)


class _Clock(keras.callbacks.Callback):
    """Times each epoch, and keeps the times so that an interrupted run still reports its whole length."""

    def __init__(self, place: Workspace | None) -> None:
        super().__init__()
        self._place = place
        stored = place.read("seconds.json", "training time") if place else None
        self.seconds = stored["seconds"] if stored else []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds[epoch:] = [time.perf_counter() - self._start]
        if self._place:
            self._place.write("seconds.json", "training time", {"seconds": self.seconds})
