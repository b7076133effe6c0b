"""The one table of settings that commands, searches and benchmarks read."""

import copy
from typing import Any

from swat_tf.data import Data
from swat_tf.presets.optimizers import FallingMuon, SteppedSGD, WarmCosineAdam, WarmCosineAdamW
from swat_tf.presets.recipe import Preset, Steps

_FASHION_MNIST = {"mean": 0.286, "std": 0.353}
_CIFAR10 = {"mean": (0.491, 0.482, 0.447), "std": (0.2023, 0.1994, 0.2010)}
_CIFAR100 = {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)}


def _grid(step: float, count: int) -> tuple[float, ...]:
    return tuple(round(step * index, 12) for index in range(count + 1))


# Lee et al. (2024) give no optimizer, batch size, length or augmentation. The epochs are those of ATDA, whose
# networks they use; we chose the rest.
_SWAT_STATES = frozenset(
    {"data", "network", "method", "method_options", "epsilon", "baseline_pgd", "test_pgd", "test_epsilons"}
)
_SWAT = [
    Preset(
        name="swat-paper-fashion-mnist",
        data="fashion-mnist",
        method="swat-paper",
        optimizer=WarmCosineAdam(0.003),
        method_options={"weight": 0.5},
        epsilon=0.1,
        epochs=50,
        baseline_pgd=Steps(40, 1 / 10),
        test_pgd=Steps(20, 1 / 10),
        test_epsilons=_grid(0.05, 5),
        stated=_SWAT_STATES,
    ),
    Preset(
        name="swat-paper-svhn",
        data="svhn",
        method="swat-paper",
        optimizer=WarmCosineAdam(0.003),
        method_options={"weight": 0.5},
        epsilon=0.02,
        epochs=50,
        baseline_pgd=Steps(20, 1 / 10),
        test_pgd=Steps(20, 1 / 10),
        test_epsilons=_grid(0.005, 5),
        stated=_SWAT_STATES,
    ),
    Preset(
        name="swat-paper-cifar10",
        data="cifar10",
        network="all-convolutional",
        method="swat-paper",
        optimizer=WarmCosineAdam(0.003),
        method_options={"weight": 1.0},
        epsilon=8 / 255,
        epochs=150,
        test_pgd=Steps(20, 1 / 4),
        test_epsilons=_grid(2 / 255, 5),
        stated=_SWAT_STATES,
    ),
]

# Bouniot et al. (2020), from their poster, slides and code.
_SAT_RESNET = Preset(
    name="sat-cifar10-resnet-20",
    data="cifar10",
    network="resnet-20",
    network_options=_CIFAR10,
    method="sat",
    method_options={"regularization": 1.0, "warmup": 0.0},
    epsilon=8 / 255,
    epochs=60,
    augment=True,
    optimizer=SteppedSGD(drops=(20 / 60, 40 / 60), factor=0.1),
    test_pgd=Steps(10, 1 / 4),
    test_epsilons=_grid(2 / 255, 15),
    stated=_SWAT_STATES | {"network_options", "epochs", "batch_size", "augment", "optimizer"},
)
# They lower the wide network's rate after 60, 150 and 230 epochs, and give no total.
_SAT_WIDE = copy.replace(
    _SAT_RESNET,
    name="sat-cifar10-wide-resnet",
    network="wide-resnet-28-10",
    epochs=250,
    optimizer=SteppedSGD(drops=(60 / 250, 150 / 250, 230 / 250), factor=0.2),
    stated=_SAT_RESNET.stated - {"epochs"},
)
_SAT = [
    _SAT_RESNET,
    _SAT_WIDE,
    copy.replace(_SAT_WIDE, name="sat-cifar100-wide-resnet", data="cifar100", network_options=_CIFAR100),
]

# The default recipe, at each data set's usual epsilon.
_OURS = [
    Preset(name=data, data=data, epsilon=epsilon, test_epsilons=grid)
    for data, epsilon, grid in [
        ("fashion-mnist", 0.1, _grid(0.05, 5)),
        ("svhn", 0.02, _grid(0.005, 5)),
        ("cifar10", 8 / 255, _grid(2 / 255, 8)),
        ("cifar100", 8 / 255, _grid(2 / 255, 8)),
    ]
]

# The longer runs with AdamW were tuned with a clean pass on the whole batch.
_WHOLE_BATCH = {"weight": 2.0, "clean_weight": 0.25, "clean_share": 1.0, "warmup": 0.2}

# These train versions 1 and 2 of saved_models/fashion_mnist.
_DEEP = Preset(
    name="fashion-mnist-deep",
    data="fashion-mnist",
    epsilon=0.1,
    network="deep-cnn",
    network_options=_FASHION_MNIST,
    method_options={
        **_WHOLE_BATCH,
        "weight": 3.0,
        "attack": Steps(3, 0.55).build(),
        "weight_perturbation": 0.005,
    },
    epochs=50,
    optimizer=WarmCosineAdamW(2e-3),
)
_DEEP_MUON = copy.replace(
    _DEEP,
    name="fashion-mnist-deep-muon",
    method_options={"weight": 2.0, "attack": Steps(3, 0.55).build()},
    epochs=17,
    optimizer=FallingMuon(0.007, weight_decay=0.15),
)

# Two stages for a cheaper network. The second goes on from the first one's weights.
_WIDE = Preset(
    name="fashion-mnist-wide",
    data="fashion-mnist",
    epsilon=0.11,
    network_options={"filters": (32, 64), "units": 256, **_FASHION_MNIST},
    method_options={**_WHOLE_BATCH, "weight_perturbation": 0.01},
    epochs=30,
    optimizer=WarmCosineAdamW(),
)
_WIDE_FINISH = _WIDE.replace(
    name="fashion-mnist-wide-finish",
    epsilon=0.1,
    method_options={
        **_WHOLE_BATCH,
        "weight": 4.0,
        "attack": Steps(5, 0.4).build(),
        "warmup": 0.0,
        "weight_perturbation": 0.005,
    },
    epochs=12,
    learning_rate=1.5e-3,
)

PRESETS = {preset.name: preset for preset in [*_OURS, _DEEP, _DEEP_MUON, _WIDE, _WIDE_FINISH, *_SWAT, *_SAT]}
NAMES = tuple(PRESETS)


def get(name: str) -> Preset:
    """The preset of that name, one of `NAMES`."""
    if name not in PRESETS:
        raise ValueError(f"Unknown preset {name!r}. Choose one of: {', '.join(NAMES)}.")
    return PRESETS[name]


def default(data: Data, epsilon: Any) -> Preset:
    """The recipe for data that no preset names: the small CNN for images, and the MLP for anything else."""
    shape = data.input_shape
    is_image = data.bounds is not None and len(shape) in (2, 3) and min(shape[:2]) >= 8
    return Preset(name="default", data=None, epsilon=epsilon, network="small-cnn" if is_image else "mlp")
