"""Measuring a machine on the networks of BigDL's DistriOptimizerPerf, as `asynctrain perf` does."""

from .measurement import Measurement, Summary
from .networks import make_network
from .workload import Settings

__all__ = ["Measurement", "Settings", "Summary", "make_network"]
