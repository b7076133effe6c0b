import functools

import keras
import pytest

from swat_tf import methods
from swat_tf.attacks import PGD, Attack
from swat_tf.storage import fingerprint
from swat_tf.storage.fingerprint import of_config


def functional(join):
    x = keras.Input((3,))
    first = keras.layers.Dense(3)(x)
    return keras.Model(x, join(x, first, keras.layers.Dense(3)(first)))


def test_wiring_and_constants_count_and_names_do_not():
    joins = [
        lambda x, a, b: b,
        lambda x, a, b: b + x,
        lambda x, a, b: b + a,
        lambda x, a, b: b * 2,
        lambda x, a, b: b * 3,
    ]
    digests = [of_config(functional(join)) for join in joins]
    assert len(set(digests)) == len(joins)
    assert digests == [of_config(functional(join)) for join in joins]


def test_a_users_method_differs_by_each_setting_and_class_attribute():
    def mine(weight, shares_a_pass):
        class Mine(methods.Method):
            joint_pass = shares_a_pass

            def __init__(self, weight, function):
                super().__init__()
                self.weight, self.function = weight, function

        return of_config(Mine(weight, functools.partial(max, 0)))

    assert len({mine(1, False), mine(1, False), mine(20, False), mine(1, True)}) == 3


@pytest.mark.parametrize("wrap", [lambda f: f, staticmethod, classmethod, property, lambda f: f(None)])
def test_any_edited_member_of_an_attack_counts(wrap):
    def digest(function):
        return fingerprint.of_own_code([type("Mine", (Attack,), {"_member": wrap(function)})()])

    assert digest(lambda _: 5) == digest(lambda _: 5) != digest(lambda _: 50)
    assert fingerprint.of_own_code([PGD(), 2.0, None]) == ""
