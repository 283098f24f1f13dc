"""Logging to an MLflow tracking server."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from .base import Point, Rejected, SendingTracker, Session

_KEY_TAG = "asynctrain.key"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MOST_METRICS, _MOST_PARAMS, _LONGEST_NAME, _LONGEST_VALUE = 1000, 100, 250, 6000


class MLflow(SendingTracker):
    """Logs scalars and settings to a run of its own in MLflow. It needs the `mlflow` extra.

    A resume goes on with the same MLflow run. A setting that has changed since then is added as a
    tag, since MLflow keeps a parameter's first value. Training never waits for the server.

    Args:
        tracking_uri: The server, or a database's URI. By default, MLflow's own settings decide.
        experiment: The experiment's name. It is created if it does not exist. The default is
            that of MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID, or else "Default".
        run_name: What MLflow is to call the run.
        settings: Further parameters of your own.
        every: Log only every Nth update. Epochs and validations are always logged.
        timeout: How many seconds a run that has ended waits for the rest to be sent.

    Raises:
        ValueError: `every` or `timeout` is out of range.
        TypeError: JSON cannot hold `settings`.
    """

    _package = _extra = "mlflow"

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        run_name: str | None = None,
        settings: Mapping[str, Any] | None = None,
        every: int = 1,
        timeout: float = 30.0,
    ) -> None:
        super().__init__(every, settings, timeout)
        self.tracking_uri, self.experiment, self.run_name = tracking_uri, experiment, run_name
        self.run_id: str | None = None
        """MLflow's id for the run, once the server has answered."""

    def _prepare(self, package: Any) -> None:
        uri = str(self.tracking_uri or package.get_tracking_uri())
        scheme = urlsplit(uri).scheme.partition("+")[0]
        try:
            if scheme in ("sqlite", "postgresql", "mysql", "mssql"):
                import_module("mlflow.store.tracking.sqlalchemy_store")
            elif scheme in ("", "file") and not uri.startswith("databricks"):
                package.MlflowClient(uri)
        except (ImportError, package.MlflowException) as error:
            raise ValueError(
                f"MLflow cannot record to a {scheme or 'file'} store here: {error}. Give "
                "tracking_uri= a server's address or, after `pip install mlflow`, sqlite:///mlflow.db"
            ) from error

    def _connect(self, package: Any, key: str) -> Session:
        client = package.MlflowClient(self.tracking_uri)
        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if name or not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            # If another run creates it first, this raises, and the next try finds it.
            known = client.get_experiment_by_name(name := name or "Default")
            experiment = known.experiment_id if known else client.create_experiment(name)
        # By a key of our own, since a checkpoint may be saved before the server has given an id.
        found = client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{key}'", max_results=1)
        if found:
            client.update_run((run := found[0]).info.run_id, "RUNNING")
        else:
            run = client.create_run(experiment, tags={_KEY_TAG: key}, run_name=self.run_name)
        self.run_id = run.info.run_id
        return _Session(package, client, run.info.run_id)


class _Session:
    def __init__(self, mlflow: Any, client: Any, run_id: str) -> None:
        self._mlflow, self._client, self._run_id = mlflow, client, run_id

    def configure(self, settings: dict[str, Any]) -> None:
        entities, known = self._mlflow.entities, self._client.get_run(self._run_id).data.params
        texts = {legal_name(name): str(value)[:_LONGEST_VALUE] for name, value in settings.items()}
        params = [entities.Param(*each) for each in texts.items() if each[0] not in known]
        tags = [
            entities.RunTag(legal_name(f"resumed with {name}"), text)
            for name, text in texts.items()
            if known.get(name, text) != text
        ]
        self._log("params", params, _MOST_PARAMS)
        self._log("tags", tags, _MOST_PARAMS)

    def log(self, points: list[Point]) -> None:
        metrics = [
            self._mlflow.entities.Metric(legal_name(name), value, int(1000 * time), step)
            for step, time, scalars in points
            for name, value in scalars.items()
        ]
        self._log("metrics", metrics, _MOST_METRICS)

    def finish(self, reason: str) -> None:
        # The client's own `set_terminated` would print links to standard output.
        self._client.update_run(self._run_id, _STATUS[reason])

    def _log(self, kind: str, entries: list[Any], most: int) -> None:
        for start in range(0, len(entries), most):
            with self._telling_rejections():
                batch = {kind: entries[start : start + most]}
                self._client.log_batch(self._run_id, **batch, synchronous=True)

    @contextmanager
    def _telling_rejections(self) -> Iterator[None]:
        try:
            yield
        except self._mlflow.MlflowException as error:
            if error.error_code in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST"):
                raise Rejected(error.message) from error
            raise


def legal_name(name: str) -> str:
    """A name that MLflow takes. One that had to be changed gets a digest, to stay distinct."""
    parts = re.sub(r"[^\w/. -]", "_", name).split("/")
    legal = "/".join(
        part if part.strip(".") and not part.startswith("..") else "_" for part in parts
    )
    if legal == name and len(name) <= _LONGEST_NAME:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:4]
    return f"{legal[: _LONGEST_NAME - 5]}-{digest}"
