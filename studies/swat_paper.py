"""The experiments of Lee, Lee, Kim and Lee (2024)."""

from pathlib import Path

from studies import command, pages, swat_attacks, swat_logits
from studies.budgets import FULL
from studies.study import Entry, Study
from swat_tf import methods
from swat_tf.experiments.experiment import announce
from swat_tf.presets import Preset
from swat_tf.results.display import Block


def entries(preset: Preset, warmup: float) -> dict[str, Entry]:
    """The methods of table 2, and the one that only the t-SNE has."""

    def theirs(name: str) -> methods.Method:
        return methods.get(name, **{**preset.replace(method=name).method_options, "warmup": warmup})

    pgd = preset.baseline_pgd.build()
    return {
        "natural": Entry("Normal", methods.Natural()),
        "pgd": Entry("AT (PGD)", methods.Madry(attack=pgd, warmup=warmup)),
        "alp": Entry("ALP", methods.ALP(attack=pgd, warmup=warmup)),
        "atda": Entry("ATDA", methods.ATDA(warmup=warmup)),
        "free": Entry("Free", methods.Free(warmup=warmup)),
        "fast": Entry("Fast", methods.Fast(warmup=warmup)),
        "ssat": Entry("SSAT", methods.SSAT(warmup=warmup)),
        "swat-paper": Entry("SWAT", theirs("swat-paper")),
        "swat-star-paper": Entry("SWAT*", theirs("swat-star-paper")),
        "mixed": Entry("Normal + AT (FGSM)", methods.Mixed(warmup=warmup)),
    }


def run(study: Study) -> Path:
    """Reproduce the SWAT paper's figures 4 to 7, table 2 and t-SNE. If interrupted, run it again to go on."""
    listed = entries(study.preset, study.warmup)
    subjects = study.train(study.chosen(listed))
    attacked, logits = {}, {}
    # A model at a time, since the graphs of the last model are the ones that are kept.
    for subject in subjects.values():
        attacked[subject.label] = swat_attacks.measure(study, subject)
        logits[subject.label] = swat_logits.measure(study, subject)
        announce(f"{subject.label}: measured")
    shown = (subjects.get("swat-paper") or next(iter(subjects.values()))).label
    blocks: list[Block] = [
        "# The SWAT paper",
        *pages.conditions(study, subjects.values(), _settings(study, len(subjects), len(listed))),
        *swat_attacks.figure_4(study, attacked),
        *swat_attacks.table_2(study, attacked),
        *swat_attacks.figure_5(study, attacked),
        *swat_logits.figure_6(study, logits, shown),
        *swat_logits.figure_7(study, logits[shown], shown),
        *swat_logits.embeddings(study, logits),
    ]
    return pages.write(study.folder / "swat-paper.md", blocks)


def _settings(study: Study, trained: int, listed: int) -> list[pages.Setting]:
    here, attacks = study.budget, (study.preset.baseline_pgd, study.published.baseline_pgd)
    certified = swat_attacks.certified_examples
    counts = [
        ("Examples under C&W", here.cw_examples, FULL.cw_examples),
        ("Examples under EAD", here.ead_examples, FULL.ead_examples),
        ("Certified examples", certified(study, here), certified(study, FULL)),
        ("Examples in each t-SNE", here.embedded_examples, FULL.embedded_examples),
    ]
    return [
        ("Methods", trained, listed),
        ("Training attack of AT (PGD) and ALP", pages.steps_name(attacks[0]), pages.steps_name(attacks[1])),
        *((name, pages.examples(study, few), pages.examples(study, all_)) for name, few, all_ in counts),
        ("Draws for each certificate", here.draws, FULL.draws),
    ]


if __name__ == "__main__":
    command.application(run)()
