"""Searches lambda, the training epsilon, the learning rate and the width on CIFAR-10. Run it again to go on.

python tuning/cifar10.py [--data FOLDER] [--max-trials 12] [--epochs 10]
"""

from common import run

import swat_tf

PRESET = swat_tf.presets.get("cifar10")


def build_classifier(hp, data):
    width = hp.Choice("width", [1, 2, 4], default=1)
    options = {"filters": (16 * width, 32 * width), "units": 100 * width}
    return PRESET.replace(network_options=options).build_classifier(data)


if __name__ == "__main__":
    run(PRESET, build_classifier, __doc__)
