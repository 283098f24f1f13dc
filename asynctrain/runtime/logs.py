"""Logging through structlog, without configuring it for the host."""

import logging
import sys
from typing import Any, cast

import structlog
from structlog.typing import FilteringBoundLogger


def get_logger(**bound: Any) -> FilteringBoundLogger:
    """The host's logger if it has configured structlog, else warnings and errors on stderr."""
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
    return cast(FilteringBoundLogger, log.bind(**bound))
