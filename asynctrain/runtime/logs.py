"""Logging through structlog, without configuring it for the host."""

import logging
import sys
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


def is_configured() -> bool:
    """Whether the host has set structlog up, so that more than warnings may be wanted."""
    return bool(getattr(sys.modules.get("structlog"), "is_configured", bool)())


def get_logger(**bound: Any) -> "FilteringBoundLogger":
    """The host's logger if it has configured structlog, else warnings and errors on stderr.

    Args:
        **bound: Fields that every entry of this logger is to have.
    """
    import structlog  # Here, since it takes longer to import than all of asynctrain.

    if structlog.is_configured():
        log = structlog.get_logger("asynctrain")
    else:
        renderer = structlog.dev.ConsoleRenderer(
            colors=False, exception_formatter=structlog.dev.plain_traceback
        )
        log = structlog.wrap_logger(
            structlog.PrintLogger(sys.stderr),
            processors=[structlog.processors.add_log_level, renderer],
            wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING),
        )
    return cast("FilteringBoundLogger", log.bind(**bound))
