"""Self-contained HTML reports. They need the extra `report`, whose packages are imported only when used."""

from swat_tf.report.experiments import write_comparison, write_search
from swat_tf.report.page import check_installed
from swat_tf.report.robustness import render, write

__all__ = ["check_installed", "render", "write", "write_comparison", "write_search"]
