"""`swat-tf evaluate`: attack a model, and say how much accuracy is left."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from swat_tf_cli import gate, measuring, options, subject

if TYPE_CHECKING:
    from swat_tf.core.threat import Threat
    from swat_tf.storage.exports import Metadata

# The default curve's budgets, as multiples of epsilon.
_MULTIPLES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)


@measuring.taking_request
def evaluate(
    request: measuring.Request,
    epsilon: options.Epsilon = None,
    norm: options.Norm = None,
    attacks: options.Suite = "standard",
    transfer_from: Annotated[
        str | None, typer.Option(help="Another model with the same classes. Attacks on it are tried too.")
    ] = None,
    gradient_samples: Annotated[
        int | None, typer.Option(min=1, help="Passes that each gradient averages, for a random model.")
    ] = None,
    curve: Annotated[
        bool, typer.Option("--curve", help="Also measure accuracy from 0 to twice epsilon, and its AUAC.")
    ] = False,
    epsilons: Annotated[
        str | None, typer.Option(help="Measure the curve at these budgets: 0,4/255,8/255.")
    ] = None,
    distortion: Annotated[
        Literal["cw", "ead", "deepfool"] | None,
        typer.Option(help="Also measure the minimal distortion, with this attack."),
    ] = None,
    fail_under: Annotated[
        str | None,
        typer.Option(
            help=f"Exit with status {gate.FAILED_STATUS} if robust accuracy is under this (0.7 or 70%), "
            "overall or as a mean over the classes, or if the evaluation is incomplete or in doubt. It needs "
            "--epsilon."
        ),
    ] = None,
    allow_warning: gate.AllowWarning = None,
    gallery: Annotated[
        bool | None,
        typer.Option(help="Show inputs in the report. Default: only for the public data sets."),
    ] = None,
) -> None:
    """Measure a model's clean and robust accuracy. Epsilon, norm and bounds default to the recorded ones."""
    least = None if fail_under is None else gate.threshold(fail_under)
    budget = None if epsilon is None else options.epsilon(epsilon)
    if least is not None and budget is None:
        raise ValueError("--fail-under needs --epsilon. The model's own record would let it choose its test.")
    grid = None if epsilons is None else options.numbers(epsilons, "--epsilons")
    measuring.check_outputs(request)

    import swat_tf

    classifier = subject.open_model(request)
    threat = _threat(classifier.metadata, budget, norm, request.bounds)
    if least is not None:
        gate.check_norm(norm, threat.norm)
    curve_budgets = _curve_budgets(threat, grid) if curve or grid else None
    source = None if transfer_from is None else swat_tf.classifiers.load(transfer_from)
    opened = subject.read_data(request, classifier)
    if distortion and not classifier.has_gradients:
        raise ValueError("--distortion needs gradients, and this model gives none.")

    shared = {
        "norm": threat.norm,
        "attacks": attacks,
        "transfer_from": source,
        "gradient_samples": gradient_samples,
    }
    # A resume folder keeps the examples too, so that a report can be asked for later at no cost.
    keep = bool(request.report or request.directory)
    result = opened.measure(
        swat_tf.evaluate, "evaluation", epsilon=threat.epsilon, keep_examples=keep, **shared
    )
    further, cut_short = {}, None
    try:
        if curve_budgets:
            further["curve"] = opened.measure(swat_tf.accuracy_curve, "curve", **curve_budgets, **shared)
        if distortion:
            further["minimal_distortion"] = opened.measure(
                swat_tf.minimal_distortion, distortion, attack=distortion, keep_examples=False
            )
    except swat_tf.classifiers.QueryBudgetExceeded as error:
        # The evaluation has been paid for, so it is given before the error.
        result.notes.append("The query budget ran out before the curve or the distortion was measured.")
        result.complete, cut_short = False, error
    for other in further.values():
        result.include(other)
    verdict = None if least is None else result.gate(least, allow_warning or ())
    measuring.finish(request, opened, result, verdict, further=further, gallery=gallery)
    if cut_short:
        raise cut_short


def _threat(record: Metadata, epsilon: Any, norm: str | None, bounds: str | None) -> Threat:
    import numpy as np

    recorded = record.threat_at(0.0)
    chosen = record.threat_at(0.0, norm, options.bounds(bounds, recorded.bounds))
    if epsilon is None:
        if record.threat is None or not np.any(record.threat.epsilon):
            raise ValueError("The model records no epsilon. Give one, such as --epsilon 8/255.")
        if chosen != recorded:
            raise ValueError(
                f"The recorded budget ({record.threat}) means something else under another norm or other "
                "bounds. Give --epsilon too."
            )
        epsilon = record.threat.epsilon
    return record.threat_at(epsilon, chosen.norm, chosen.bounds)


def _curve_budgets(threat: Threat, grid: list[float] | None) -> dict[str, Any]:
    """Arguments for `accuracy_curve`, checked now. With a budget per feature, they are multiples of it."""
    from swat_tf.core.threat import Axis
    from swat_tf.results.curve import sorted_epsilons

    axis = Axis(threat)
    grid = sorted_epsilons(grid or axis.multiples(_MULTIPLES))
    axis.threat_at(grid[-1])
    return {"epsilons": grid, "feature_scale": axis.feature_scale}
