"""`swat-tf evaluate`: attack a model, and say how much accuracy is left."""

from typing import Annotated, Literal

import typer

from swat_tf_cli import measuring, options, shell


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
            help=f"Exit with status {shell.FAILED_STATUS} if robust accuracy is under this (0.7 or 70%), "
            "overall or as a mean over the classes, or if the evaluation is incomplete or in doubt. It needs "
            "--epsilon."
        ),
    ] = None,
    allow_warning: options.AllowWarning = None,
    gallery: Annotated[
        bool | None,
        typer.Option(help="Show inputs in the report. Default: only for the public data sets."),
    ] = None,
) -> None:
    """Measure a model's clean and robust accuracy. Epsilon, norm and bounds default to the recorded ones."""
    least, budget = options.threshold(fail_under), options.epsilon(epsilon)
    if least is not None and budget is None:
        raise ValueError("--fail-under needs --epsilon. The model's own record would let it choose its test.")
    grid = None if epsilons is None else options.numbers(epsilons, "--epsilons")
    measuring.check_outputs(request)

    from swat_tf import classifiers
    from swat_tf.experiments import release

    classifier = measuring.open_model(request)
    threat = release.threat_for(classifier.metadata, budget, norm, options.bounds(request.bounds))
    if least is not None:
        release.check_stated_norm(norm, threat.norm)
    budgets = release.curve_budgets(threat, grid) if curve or grid else None
    source = None if transfer_from is None else classifiers.load(transfer_from)
    subject = measuring.Subject(request, classifier)
    if distortion and not classifier.has_gradients:
        raise ValueError("--distortion needs gradients, and this model gives none.")
    found = release.assess(
        subject.measure,
        threat.epsilon,
        budgets,
        distortion,
        keep_examples=bool(request.report),
        norm=threat.norm,
        attacks=attacks,
        transfer_from=source,
        gradient_samples=gradient_samples,
    )
    if subject.workspace and not found.error and "query-budget" not in found.result.doubts:
        subject.workspace.finish()
    verdict = None if least is None else found.result.gate(least, allow_warning or ())
    measuring.finish(subject, found.result, verdict, further=found.further, gallery=gallery)
    if found.error:
        raise found.error
