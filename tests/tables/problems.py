"""Small tables and models on which the best attack can be worked out, or found by trying everything."""

import functools
import itertools

import keras
import numpy as np
import pandas as pd

from swat_tf import AnyCategory, Change

CHANNELS = ["app", "phone", "shop", "wéb"]
# What each adds to the log-odds of class 1.
SLOPES = {"amount": 0.02, "age": -0.11, "Yearly income": 0.0004, "visits": 0.3}
BY_CHANNEL = dict(zip(CHANNELS, (0.0, 0.4, -0.5, 0.2), strict=True))
BY_REGION = np.array([0.3, -0.3, 0.1])
BY_PLAN = np.array([0.25, -0.2, 0.0])
BIAS = -1.2

BUDGETS = {
    "amount": 12.5,
    "age": Change(down=0, up=2.9, step=1),
    "Yearly income": Change(down=0.1, up=0.02, relative=True),
    "visits": 1.5,
    "channel": AnyCategory(),
    "region": AnyCategory(),
    "plan": AnyCategory(),
}


def payments(count=300, seed=0):
    """An input of every kind: real, whole, text, a code, one-hot, and an integer too large for float32."""
    rng = np.random.default_rng(seed)
    return {
        "amount": rng.uniform(0, 200, count).astype("float32"),
        "age": rng.integers(18, 70, count).astype("float32"),
        "Yearly income": rng.uniform(2000, 15000, count).astype("float32"),
        "visits": rng.integers(0, 6, count),
        "channel": rng.choice(CHANNELS, count),
        "region": rng.choice([10, 20, 30], count),
        "plan": np.eye(3, dtype="float32")[rng.integers(0, 3, count)],
        "day": 20_240_101 + rng.integers(0, 28, count),
    }


def log_odds(x):
    numbers = sum(slope * np.asarray(x[name], "float64") for name, slope in SLOPES.items())
    channel = np.array([BY_CHANNEL[name] for name in x["channel"]])
    return BIAS + numbers + channel + BY_REGION[x["region"] // 10 - 1] + x["plan"] @ BY_PLAN + x["day"] % 2


def linear_model(activation="sigmoid"):
    """It gives `log_odds`, and fails on any text or code that the data doesn't have."""
    kinds = {"visits": "int64", "channel": "string", "region": "int64", "day": "int64"}
    inputs = {
        name: keras.Input(values.shape[1:] or (1,), dtype=kinds.get(name, "float32"), name=name)
        for name, values in payments(1).items()
    }
    strict = {"num_oov_indices": 0, "output_mode": "multi_hot"}
    parts = [
        *(inputs[name] for name in SLOPES),
        keras.layers.StringLookup(vocabulary=CHANNELS, **strict)(inputs["channel"]),
        keras.layers.IntegerLookup(vocabulary=[10, 20, 30], **strict)(inputs["region"]),
        inputs["plan"],
        inputs["day"] % 2,
    ]
    last = keras.layers.Dense(1, activation)
    output = last(keras.ops.concatenate([keras.ops.cast(part, "float32") for part in parts], axis=1))
    weights = np.concatenate([[*SLOPES.values()], [*BY_CHANNEL.values()], BY_REGION, BY_PLAN, [1.0]])
    last.set_weights([weights[:, None], np.array([BIAS])])
    return keras.Model(inputs, output)


def swing(x, y, names):
    """The most that `BUDGETS` of these names can move the log-odds against each example's class."""
    side = np.where(y == 1, -1, 1)

    def best(options, own):
        return np.max(side[:, None] * np.asarray(options), axis=1) - side * own

    income = np.asarray(x["Yearly income"], "float64")
    gains = {
        "amount": 12.5 * 0.02,
        "age": np.where(y == 1, 2 * 0.11, 0),
        "Yearly income": 0.0004 * income * np.where(y == 1, 0.1, 0.02),
        "visits": 0.3,
        "channel": best([*BY_CHANNEL.values()], np.array([BY_CHANNEL[name] for name in x["channel"]])),
        "region": best(BY_REGION, BY_REGION[x["region"] // 10 - 1]),
        "plan": best(BY_PLAN, x["plan"] @ BY_PLAN),
    }
    return sum(gains[name] for name in names)


def survivors(x, y, names, threshold=0.5):
    return np.where(y == 1, 1, -1) * (log_odds(x) - np.log(threshold / (1 - threshold))) > swing(x, y, names)


@functools.cache
def tangled(stepped, count=200, seed=0):
    """A ReLU network of three classes on a table with a one-hot group, and budgets for `stepped` counts."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({f"n{i}": rng.integers(0, 20, count) for i in range(8)})
    frame = frame.join(pd.get_dummies(pd.Series(rng.choice(list("abcde"), count)), prefix="kind")).astype(
        "f4"
    )
    scale = np.r_[np.full(8, 0.17), np.full(5, 0.25)]
    layers = [keras.layers.Dense(24, "relu"), keras.layers.Dense(24, "relu"), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((13,)), *layers])
    first = rng.normal(size=(13, 24)) * scale[:, None]
    weights = [first, -frame.mean().to_numpy() @ first, rng.normal(size=(24, 24)) / 4, np.zeros(24)]
    model.set_weights([*weights, rng.normal(size=(24, 3)), np.zeros(3)])
    logits = np.asarray(model(frame.to_numpy()))
    layers[-1].bias.assign(-logits.mean(axis=0))
    budgets = {f"n{i}": Change(down=1, up=1, step=1) for i in range(stepped)} | {"kind": AnyCategory()}
    return model, frame, (logits - logits.mean(axis=0)).argmax(axis=1), budgets


def survivors_of_every_choice(model, frame, y, stepped, target=None):
    moves = np.zeros((3**stepped, 8), "float32")
    moves[:, :stepped] = list(itertools.product((-1, 0, 1), repeat=stepped))
    w1, b1, w2, b2, w3, b3 = model.get_weights()
    changes = ((moves @ w1[:8])[:, None] + w1[8:]).reshape(-1, 24)
    answers = [
        (np.maximum(np.maximum(row[:8] @ w1[:8] + b1 + changes, 0) @ w2 + b2, 0) @ w3 + b3).argmax(axis=1)
        for row in frame.to_numpy()
    ]
    if target is None:
        return np.array([np.all(found == label) for found, label in zip(answers, y, strict=True)])
    return np.array([target not in found for found in answers]) | (y == target)
