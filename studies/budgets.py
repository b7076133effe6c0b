"""How much of the papers' work a study does."""

import copy
import dataclasses

from swat_tf.presets import Preset, WarmCosineAdam


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """The defaults are the papers' own. None is the preset's setting, or every example.

    Attributes:
        small: Train the small CNN with Adam, and use PGD-7 wherever a baseline trains on PGD.
        epochs, pgd_epochs: For methods that train on at most one attack step, and for those that take more.
        train_examples: The size of a stratified sample to train on.
        methods: Train only these of a paper's methods.
        suite: The attacks behind robust accuracy.
        test_examples: For everything under an L-infinity budget.
        certified_examples: None is a hundredth of the test set, as in the SWAT paper.
        batches: Test batches whose clean and adversarial logits are compared.
    """

    small: bool = False
    epochs: int | None = None
    pgd_epochs: int | None = None
    train_examples: int | None = None
    methods: tuple[str, ...] | None = None
    suite: str = "standard"
    test_examples: int | None = None
    cw_examples: int | None = None
    ead_examples: int | None = None
    certified_examples: int | None = None
    draws: int = 100_000
    embedded_examples: int = 2000
    batches: int = 20

    def applied_to(self, preset: Preset) -> Preset:
        if not self.small:
            return preset
        ours = Preset(name="default", data=None, epsilon=preset.epsilon)
        return preset.replace(
            network=ours.network, optimizer=WarmCosineAdam(0.003), baseline_pgd=ours.baseline_pgd
        )


FULL = Budget()
# One-step training collapses only after some epochs, and is cheap, so it gets more of them than PGD training.
_TWO_CORE = Budget(
    small=True,
    epochs=8,
    pgd_epochs=3,
    suite="quick",
    test_examples=1000,
    cw_examples=100,
    ead_examples=50,
    certified_examples=100,
    draws=1000,
    embedded_examples=200,
)
BUDGETS = {
    "two-core": _TWO_CORE,
    # Each paper's own methods against PGD training alone, at equal epochs.
    "brief": copy.replace(
        _TWO_CORE, epochs=5, pgd_epochs=5, methods=("natural", "pgd", "swat-paper", "swat-star-paper", "sat")
    ),
    "full": FULL,
}
