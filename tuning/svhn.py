"""Searches lambda, the training epsilon, the learning rate and the width on SVHN. Run it again to go on.

python tuning/svhn.py [--data FOLDER] [--max-trials 12] [--epochs 10]
"""

from common import run

import swat_tf

PRESET = swat_tf.presets.get("svhn")


def build_classifier(hp, data):
    units = hp.Choice("units", [100, 200, 400], default=100)
    return PRESET.replace(network_options={"units": units}).build_classifier(data)


if __name__ == "__main__":
    run(PRESET, build_classifier, __doc__)
