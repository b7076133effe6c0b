"""Experiments behind the manual's results. Run each from the repository as `python -m studies.NAME`."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import swat_tf  # noqa: F401 (it sets what TensorFlow reads on import)
