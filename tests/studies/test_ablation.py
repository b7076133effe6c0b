"""The ablation's choices and bookkeeping, without its training."""

import numpy as np
import tensorflow as tf

from studies import ablation, variants
from swat_tf.attacks import Task
from swat_tf.core.ball import Ball
from swat_tf.methods import SWAT, Shard


def test_a_setting_is_chosen_on_validation_data_and_reported_on_test_data():
    class Known:
        def on_validation(self, variant, seed):
            return {"Clean": 80.0, "Robust": 70.0 + (variant.name == "sliced 6") + variant.learning_rate}

        def on_test(self, variant, seed):
            return {"Robust": 60.0 + 2 * seed + 10 * (variant.name == "sliced 2")}

    _, trials, _, results = ablation.terms(Known(), range(3))
    assert len(trials.rows) == 3 * len(variants.TERMS)
    assert ("sliced 6, rate 0.006", "62.0 ± 2.0") in results.rows


def test_an_edited_variant_gets_another_folder():
    x, first = np.zeros((2, 3), "float32"), variants.Variant("same")
    edited = [first.at_twice_the_rate(), variants.Variant("same", lambda _: SWAT(clean_weight=1))]
    assert first.folder_name(x) == variants.Variant("same").folder_name(x)
    assert len({variant.folder_name(x) for variant in (first, *edited)}) == 3
    reuse = variants.WIDENINGS["Perturbations reused"]
    assert reuse.folder_name(x) == reuse.folder_name(x)


def test_an_example_starts_from_its_own_last_perturbation():
    x = np.random.default_rng(0).uniform(0.2, 0.8, (5, 3)).astype("float32")
    moves = np.random.default_rng(1).uniform(-0.1, 0.1, x.shape).astype("float32")
    method = variants.reusing_perturbations(x)

    def perturb(rows, attack):
        task = Task(None, Ball(tf.constant(x[rows]), "linf", 0.1, 0.0, 1.0), None, None)
        return method.perturb(Shard(task, attack, None, None))

    perturb([0, 1, 2, 3, 4], lambda task: task.ball.center + moves)
    np.testing.assert_allclose(
        perturb([3, 1], lambda task: task.random_start()), (x + moves)[[3, 1]], atol=1e-6
    )
