"""The plugins that come with asynctrain. They use only its public names, as yours would."""

from .averaging.gradients import GradientAveraging
from .averaging.parameters import ParameterAveraging
from .averaging.sharding import Sharding
from .checkpointer import Checkpointer
from .compression import Compression, Quantize, Threshold, TopK
from .keep_state import KeepState
from .metrics_log import MetricsLog
from .monitor import EarlyStopping, ReduceOnPlateau
from .parameter_server.hook import ParameterServerHook
from .parameter_server.server import ParameterServer
from .progress import Progress
from .remote.client import RemoteServer
from .stop_on_signal import StopOnSignal
from .tensorboard import TensorBoard
from .timeline import Timeline
from .trackers.mlflow import MLflow
from .trackers.prometheus import Prometheus
from .trackers.wandb import WandB
from .weight_average import WeightAverage

__all__ = [
    "Checkpointer",
    "Compression",
    "EarlyStopping",
    "GradientAveraging",
    "KeepState",
    "MLflow",
    "MetricsLog",
    "ParameterAveraging",
    "ParameterServer",
    "ParameterServerHook",
    "Progress",
    "Prometheus",
    "Quantize",
    "ReduceOnPlateau",
    "RemoteServer",
    "Sharding",
    "StopOnSignal",
    "TensorBoard",
    "Threshold",
    "Timeline",
    "TopK",
    "WandB",
    "WeightAverage",
]
