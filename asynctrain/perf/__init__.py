"""Measuring a machine on the networks of BigDL's DistriOptimizerPerf, as `asynctrain perf` does."""

from .measurement import Measurement
from .networks import make_network
from .settings import Settings
from .summary import Summary

__all__ = ["Measurement", "Settings", "Summary", "make_network"]
