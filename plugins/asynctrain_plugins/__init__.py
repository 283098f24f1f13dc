"""The plugins that come with asynctrain. They use only its public names, as yours would."""

from .parameter_server.hook import ParameterServerHook
from .parameter_server.server import ParameterServer
from .progress import Progress

__all__ = ["ParameterServer", "ParameterServerHook", "Progress"]
