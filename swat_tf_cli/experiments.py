"""What `tune` and `compare` share."""

from pathlib import Path
from typing import Any

from swat_tf_cli import options, setup, shell


def library_arguments(job: setup.Setup, request: setup.Request, epsilons: str | None) -> dict[str, Any]:
    return {
        "epsilon": None if request.epsilon is None else job.preset.epsilon,
        "epsilons": None if epsilons is None else options.numbers(epsilons, "--epsilons"),
        "preset": job.preset,
        "norm": job.norm,
        "bounds": job.data.bounds,
        "class_names": job.data.class_names,
        "details": job.details,
    }


def facts(job: setup.Setup, request: setup.Request) -> dict[str, str]:
    """For under a report's title, with no parent folders."""
    network = job.model_file.name if job.model_file else job.preset.network
    return {"Data": Path(request.data or job.preset.data or "").resolve().name, "Network": network}


def can_report() -> bool:
    """The work is worth doing without its report, which the same command can add later."""
    from swat_tf import report

    try:
        report.check_installed()
    except ImportError as error:
        shell.say("Warning", "yellow", f"There will be no HTML report. {error}")
        return False
    return True
