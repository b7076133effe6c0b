"""`swat-tf evaluate`: attack a model, and say how much accuracy is left."""

import time
from typing import Annotated, Literal

import typer

from swat_tf_cli import measuring, options, shell


@measuring.taking_request
def evaluate(
    request: measuring.Request,
    epsilon: options.Epsilon = None,
    norm: options.Norm = None,
    threat_file: options.ThreatFile = None,
    target: options.Target = None,
    untargeted: options.Untargeted = False,
    threshold: options.Threshold = None,
    attacks: options.Suite = "standard",
    transfer_from: Annotated[
        str | None,
        typer.Option(
            help="Another model with the same classes, whose attacks are tried too. For a .tflite or .onnx "
            "file, its float original."
        ),
    ] = None,
    gradient_samples: Annotated[
        int | None, typer.Option(min=1, help="Passes that each gradient averages, for a random model.")
    ] = None,
    time_budget: Annotated[
        str | None,
        typer.Option(help="Attack as many random examples in full as fit in this time: 90s, 10m or 2h."),
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Also give the clean accuracy among this many highest scores.")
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
            "overall or as a mean over the classes, or if the evaluation is incomplete or in doubt. With a "
            "target, robust recall must reach it too. fraud=70% is a bar for one class. It needs --epsilon "
            "or --threat."
        ),
    ] = None,
    allow_warning: options.AllowWarning = None,
    gallery: Annotated[
        bool | None,
        typer.Option(help="Show inputs in the report. Default: only for the public data sets."),
    ] = None,
) -> None:
    """Measure a model's clean and robust accuracy. The threat defaults to the recorded one."""
    began, seconds = time.monotonic(), options.seconds(time_budget)
    least = options.bars(fail_under)
    if least is not None and epsilon is None and threat_file is None:
        raise ValueError(
            "--fail-under needs --epsilon or --threat. The model's own record would let it choose its test."
        )
    flags = {
        "epsilon": epsilon,
        "norm": norm,
        "bounds": request.bounds,
        "target": target,
        "threshold": threshold,
    }
    stated = options.threat(threat_file, untargeted, **flags)
    grid = None if epsilons is None else options.numbers(epsilons, "--epsilons")
    measuring.check_outputs(request)

    from swat_tf import classifiers
    from swat_tf.experiments import release

    classifier = measuring.open_model(request)
    source = None if transfer_from is None else classifiers.load(transfer_from)
    if source:
        classifier.take_record_of(source)
    threat = release.threat_for(classifier.metadata, **stated)
    if least is not None:
        release.check_stated(stated, threat)
    has_own_threshold = threat.threshold != classifier.metadata.threat_at(0.0).threshold
    if distortion and (threat.is_named or threat.target is not None or has_own_threshold):
        raise ValueError(
            "--distortion finds the nearest mistake of any kind, over all features, so it takes no target, "
            "threshold or budgets by name."
        )
    budgets = release.curve_budgets(threat, grid) if curve or grid else None
    subject = measuring.Subject(request, classifier, stated["bounds"])
    if distortion and not classifier.has_gradients:
        raise ValueError("--distortion needs gradients, and this model gives none.")
    found = release.assess(
        subject.measure,
        threat.epsilon,
        budgets,
        distortion,
        {
            "keep_examples": "gallery" if request.report else False,
            # Reading the model and the data counts too.
            "time_budget": seconds and max(seconds - (time.monotonic() - began), 1e-3),
            "top_k": top_k,
        },
        norm=threat.norm,
        target=threat.target,
        threshold=threat.threshold,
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
