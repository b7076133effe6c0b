"""Rewrites a network's graph into one that gives the same numbers and gradients sooner on a CPU.

It works on operations, not layers, so it serves live, exported and training graphs alike.
"""

from swat_tf.shortcuts.region import Region, apply_to

__all__ = ["Region", "apply_to"]
