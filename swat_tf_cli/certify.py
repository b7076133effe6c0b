"""`swat-tf certify`: L2 certificates by randomized smoothing."""

from typing import Annotated

import typer

from swat_tf_cli import measuring, options, shell


@measuring.taking_request
def certify(
    request: measuring.Request,
    sigma: Annotated[str, typer.Option(help="The noise's standard deviation, in the input's units.")],
    draws: Annotated[int, typer.Option(min=1, help="Noisy copies of each example for its bound.")] = 100_000,
    selection_draws: Annotated[int, typer.Option(min=1, help="Noisy copies that choose the class.")] = 100,
    alpha: Annotated[float, typer.Option(help="The chance that any one certificate is wrong.")] = 0.001,
    fail_under: Annotated[
        str | None,
        typer.Option(
            help=f"Exit with status {shell.FAILED_STATUS} if certified accuracy at --radius is under this "
            "(0.7 or 70%)."
        ),
    ] = None,
    radius: Annotated[str | None, typer.Option(help="The L2 radius that --fail-under judges.")] = None,
    allow_warning: options.AllowWarning = None,
) -> None:
    """Certify an L2 radius for each example, for the model's majority vote under Gaussian noise."""
    if (fail_under is None) != (radius is None):
        raise ValueError("--fail-under and --radius go together: the gate judges the accuracy at one radius.")
    least = options.threshold(fail_under)
    noise, judged = _number(sigma, "--sigma"), _number(radius or "0", "--radius")
    measuring.check_outputs(request)

    import swat_tf
    from swat_tf.results.certification import ceiling

    if 0 < alpha < 1 and judged > (largest := ceiling(noise, draws, alpha)):
        raise ValueError(
            f"With these draws and this sigma, no radius can pass {largest:.4g}, so --radius {judged:g} "
            "could never be reached. Raise --draws or --sigma."
        )
    subject = measuring.Subject(request, measuring.open_model(request), options.bounds(request.bounds))
    result = subject.measure(
        swat_tf.certify,
        "certification",
        sigma=noise,
        draws=draws,
        selection_draws=selection_draws,
        alpha=alpha,
    )
    verdict = None if least is None else result.gate(least, judged, allow_warning or ())
    measuring.finish(subject, result, verdict)


def _number(text: str, option: str) -> float:
    value, *others = options.numbers(text, option)
    if others or value < 0:
        raise ValueError(f"{option} takes one number that isn't negative, such as 0.25. Received: {text!r}.")
    return value
