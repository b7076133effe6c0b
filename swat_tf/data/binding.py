"""Lays a threat that goes by name over the features of a packed row."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from swat_tf.core import budgets
from swat_tf.core.layout import EXACT, Field, Layout
from swat_tf.core.rules import Choice, Rules
from swat_tf.core.threat import Threat

_MOST_CATEGORIES = 4096
# A larger input is left to its gradient, since a search tries one feature at a time.
_MOST_SEARCHED = 256

type Categories = Mapping[str, list[Any]]


def with_categories(
    layout: Layout, threat: Threat, columns: Mapping[str, Any], known: Categories
) -> tuple[Layout, Categories]:
    """Adds the categories in these columns to those known, and gives each a code in the layout."""
    categories = dict(known)
    for name, choice in threat.choices.items():
        fields = _members(name, choice, layout)
        rows = np.concatenate([field.encoded(columns[field.name]) for field in fields], axis=1)
        is_one_hot = np.isin(rows, (0, 1)).all() and rows.sum(axis=1).max() <= 1
        if len(fields) > 1 and not is_one_hot:
            raise ValueError(
                f"The columns {[field.name for field in fields]} of {name!r} are not one-hot. List the "
                "right ones as its `columns`."
            )
        if rows.shape[1] > 1:
            met = [row for row in known.get(name, []) if np.shape(row) == rows.shape[1:]]
            met += np.eye(rows.shape[1]).tolist() if is_one_hot else []
            found = np.unique([*met, *np.unique(rows, axis=0).tolist()], axis=0).tolist()
        else:
            (field,) = fields
            met = [each for each in known.get(name, []) if isinstance(each, str) == (field.dtype == "string")]
            found = sorted({*met, *field.decoded(np.unique(rows)).ravel().tolist()})
            layout = layout.including({field.name: np.array([*found, *(choice.among or ())], object)})
        if len(found) > _MOST_CATEGORIES and choice.among is None:
            raise ValueError(
                f"{name!r} has {len(found):,} categories, and a search takes at most {_MOST_CATEGORIES:,}. "
                "List those that an attacker can choose `among`."
            )
        categories[name] = found
    return layout, categories


def bound(threat: Threat, layout: Layout, categories: Categories) -> Threat:
    """With one budget and one pair of bounds for each feature, and `rules` where numbers can't say it."""
    if not (threat.is_named or layout.is_split):
        return threat
    size = math.prod(layout.shape)
    if not isinstance(threat.epsilon, dict):
        epsilon = _spread(threat.epsilon, "epsilon", layout) * _real_features(layout)
        return copy.replace(
            threat, **_shaped(layout, epsilon, _bounds(threat, layout, _real_features(layout)))
        )

    down, up, step, relative = np.zeros((4, size))
    choices, taken = [], set[str]()
    for name, budget in threat.epsilon.items():
        if isinstance(budget, budgets.AnyCategory):
            fields = _members(name, budget, layout)
            choices.append(Choice(_positions(layout, fields), _options(name, budget, fields, categories)))
        else:
            fields = [_field(name, layout, "epsilon")]
            change, span = _fitted(budgets.as_change(budget), *fields), layout.spans[name]
            down[span], up[span], step[span] = change.down, change.up, change.step or 0
            relative[span] = change.relative
            if (change.down or change.up) and fields[0].size <= _MOST_SEARCHED:
                choices += [
                    Choice(one, None, not fields[0].is_real) for one in _positions(layout, fields)[:, None]
                ]
        if twice := taken.intersection(field.name for field in fields):
            raise ValueError(f"`epsilon` gives {twice.pop()!r} two budgets.")
        taken.update(field.name for field in fields)

    lower, upper = _bounds(threat, layout, down + up > 0)
    is_plain = all(isinstance(budget, float) for budget in threat.epsilon.values()) and not step.any()
    if threat.norm == "l2" and not is_plain:
        raise ValueError("An input of whole numbers moves in steps, which the `norm` 'l2' can't honour.")
    if threat.norm == "l2" or (is_plain and np.all(up < upper - lower)):
        return copy.replace(threat, **_shaped(layout, up, (lower, upper)))
    down, up, step, relative = (each.reshape(layout.shape) for each in (down, up, step, relative))
    rules = Rules(down, up, step, relative > 0, tuple(choices))
    return copy.replace(
        threat, epsilon=1.0, bounds=_shaped(layout, up, (lower, upper))["bounds"], rules=rules
    )


def check(rows: np.ndarray, layout: Layout, threat: Threat) -> None:
    """Refuses, by name, packed examples that don't fit the bound threat."""
    flat, rules = rows.reshape(len(rows), -1), threat.rules
    epsilon, lower, upper = (np.broadcast_to(each, layout.shape).ravel() for each in threat.arrays())
    if rules:
        epsilon = (np.maximum(rules.down, rules.up) * ~rules.relative).ravel()
    lowest, highest, slack = (
        flat.min(axis=0),
        flat.max(axis=0),
        np.broadcast_to(threat.rounding, layout.shape).ravel(),
    )
    is_outside = (lowest < lower - slack) | (highest > upper + slack)
    for field in layout.fields:
        span = layout.spans[field.name]
        if is_outside[span].any():
            raise ValueError(
                f"{field.name!r} ranges from {lowest[span].min():.9g} to {highest[span].max():.9g}, outside "
                f"the bounds ({lower[span].min():g}, {upper[span].max():g}). Rescale it, or pass its true "
                "range as `bounds` (None is unbounded) with epsilon in the same units."
            )
        step = rules.step.flat[span.start] if rules else 0
        if 0 < step < np.spacing(np.abs([lowest[span], highest[span]]).max()):
            raise ValueError(
                f"{field.name!r} is too large for float32 to hold a step of {step:g}. Rescale it."
            )
        if len(field.shape) > 1:
            own = Threat(0.0, bounds=(lower[span].min(), upper[span].max()))
            own.check_units(flat[:, span].reshape(-1, *field.shape), "epsilon", float(epsilon[span].max()))


def groups(threat: Threat, layout: Layout) -> dict[str, np.ndarray]:
    """For each budget's name, its positions in the flat row."""
    named = threat.epsilon if isinstance(threat.epsilon, dict) else {}
    return {name: _positions(layout, _members(name, budget, layout)) for name, budget in named.items()}


def _field(name: str, layout: Layout, setting: str) -> Field:
    if name not in layout.names:
        raise ValueError(
            f"`{setting}` names {name!r}, which the model doesn't take. It takes {list(layout.names[:30])}."
        )
    return layout.field(name)


def _members(name: str, budget: budgets.Budget, layout: Layout) -> list[Field]:
    names = [name]
    if isinstance(budget, budgets.AnyCategory) and (budget.columns or name not in layout.names):
        names = list(
            budget.columns or [each for each in layout.names if each.startswith(f"{name}_")] or names
        )
    fields = [_field(each, layout, "epsilon") for each in names]
    if sum(field.size for field in fields) > 1 and any(field.values is not None for field in fields):
        raise ValueError(f"{name!r} has several texts in each example, so it is no single category.")
    return fields


def _positions(layout: Layout, fields: list[Field]) -> np.ndarray:
    return np.concatenate([np.r_[layout.spans[field.name]] for field in fields])


def _options(name: str, choice: budgets.AnyCategory, fields: list[Field], known: Categories) -> np.ndarray:
    wanted, width = list(choice.among or known[name]), sum(field.size for field in fields)
    if width == 1:
        options = fields[0].encoded(np.array(wanted, object))
    elif choice.among is None:
        options = np.array(wanted)
    else:
        labels: list[Any] = [field.name for field in fields] if len(fields) > 1 else list(range(width))
        if unknown := [each for each in wanted if each not in labels]:
            raise ValueError(f"`among` for {name!r} must list some of {labels[:30]}, not {unknown[0]!r}.")
        options = np.eye(width)[[labels.index(each) for each in wanted]]
    own = [] if choice.among is None else [np.full((1, width), np.nan)]
    return np.concatenate([options, *own]).astype("float32")


def _fitted(change: budgets.Change, field: Field) -> budgets.Change:
    """An input of whole numbers moves in whole steps."""
    if field.is_real or not (change.down or change.up):
        return change
    if field.values is not None:
        kind = "text" if field.dtype == "string" else "numbers too large for float32"
        raise ValueError(f"{field.name!r} holds {kind}, so its budget can only be a choice of category.")
    if (change.step or 1) % 1:
        raise ValueError(f"The model takes {field.name!r} as whole numbers, so its `step` must be one too.")
    if field.size > _MOST_SEARCHED:
        raise ValueError(
            f"The model takes {field.name!r} as {field.dtype}, which gives no gradient, and it has too many "
            "values to search. Use a form of the model that takes it as float32."
        )
    return copy.replace(change, step=change.step or 1)


def _real_features(layout: Layout) -> np.ndarray:
    if pixels := [field.name for field in layout.fields if field.dtype == "uint8" and len(field.shape) > 1]:
        raise ValueError(
            f"The model takes {pixels[0]!r} as uint8, so one `epsilon` for all inputs would not attack it. "
            "Use a form of the model that takes it as float32, or give the budgets by name."
        )
    return layout.is_real


def _spread(values: Any, setting: str, layout: Layout) -> np.ndarray:
    if np.ndim(values) and layout.is_split:
        raise ValueError(f"The model has several inputs, so give `{setting}` as one number or by name.")
    if np.ndim(values):
        Threat(np.zeros(np.shape(values)), bounds=None).check_shape(layout.shape)
    return np.broadcast_to(values, layout.shape).ravel()


def _bounds(threat: Threat, layout: Layout, covered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One pair of numbers for all is for the `covered` features alone."""
    lower, upper = np.full(covered.shape, -np.inf), np.full(covered.shape, np.inf)
    if isinstance(threat.bounds, dict):
        for name, ends in threat.bounds.items():
            if _field(name, layout, "bounds").values is not None:
                raise ValueError(f"{name!r} holds text or very large numbers, so it can have no `bounds`.")
            lower[layout.spans[name]], upper[layout.spans[name]] = ends
    elif threat.bounds:
        lower, upper = (
            np.where(covered | bool(np.ndim(given)), _spread(given, "bounds", layout), open_end)
            for given, open_end in zip(threat.bounds, (lower, upper), strict=True)
        )
    for field in layout.fields:
        if not field.is_real and field.values is None:
            span, info = layout.spans[field.name], np.iinfo("uint8" if field.dtype == "bool" else field.dtype)
            if info.min > -EXACT:
                lower[span] = lower[span].clip(min=info.min)
            if info.max < EXACT:
                upper[span] = upper[span].clip(max=1 if field.dtype == "bool" else info.max)
    return lower, upper


def _shaped(layout: Layout, epsilon: np.ndarray, bounds: tuple[np.ndarray, np.ndarray]) -> dict[str, Any]:
    return {"epsilon": epsilon.reshape(layout.shape), "bounds": [end.reshape(layout.shape) for end in bounds]}
