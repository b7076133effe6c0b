"""The `swat-tf` command: options in, library calls, progress out.

Commands import `swat_tf` inside their bodies, so that `--help` doesn't wait for TensorFlow.
"""
