"""Job management for scripts, equivalent to the fedmq command."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from . import _arguments as arguments
from ._calls import Options, call, read_string, store_exception
from ._client import Client, Connection
from ._native import ffi, lib
from .tensors import Params, ParamsLike, create_native_params, create_views

Record = dict[str, Any]


def _on_history(line: Any, user: Any) -> None:
    ffi.from_handle(user)(json.loads(read_string(line)))


ffi.def_extern("on_history", onerror=store_exception)(_on_history)


def _get_label(source: object) -> str:
    """The placeholder for a model in the job's settings. The broker never reads it as a path."""
    return "(a dict)" if isinstance(source, Mapping) else str(source)


class Admin(Client):
    """A connection for managing jobs. With a site's kit, it can read that site's status."""

    def __init__(
        self,
        kit: arguments.Path | None = None,
        *,
        address: str | None = None,
        connect_timeout: float | None = 9,
    ) -> None:
        options = Options(kit, None, address, connect_timeout)
        super().__init__(Connection(lib.fedmq_admin_new, lib.fedmq_admin_destroy, options))

    def submit(
        self, settings: Mapping[str, Any], model: ParamsLike | arguments.Path | None = None
    ) -> None:
        """Starts a job with a built-in workflow, and returns once the job is durable.

        `settings` has the keys of a job file. A dict of tensors is accepted in place of any model
        path.
        """
        fields = {"workflow": "fedavg", **arguments.to_mapping("settings", settings)}
        if model is not None:
            fields["model"] = model
        sources = dict(arguments.to_mapping("models", fields.get("models", {})))
        if sources:
            fields["models"] = {name: _get_label(source) for name, source in sources.items()}
        if "model" in fields:
            sources["model"], fields["model"] = fields["model"], _get_label(fields["model"])
        settings_json = arguments.to_json_object("settings", fields)
        names = arguments.to_texts("the names in models", sources)
        copies = [create_native_params(name, source) for name, source in sources.items()]
        named = [(name, copy.pointer) for name, copy in zip(names, copies, strict=True)]
        self._call(lib.fedmq_admin_submit, settings_json, named, len(named))

    def status(self, job: str | None = None) -> Record:
        """Returns the status of `job`, or of all jobs."""
        text = self._call(lib.fedmq_admin_status, arguments.to_optional_text("job", job))
        status: Record = json.loads(read_string(ffi.gc(text, lib.free)))
        return status

    def history(self, job: str) -> list[Record]:
        """Returns the job's history records."""
        records: list[Record] = []
        self._read_history(job, records.append, follow=False)
        return records

    def wait(self, job: str, on_record: Callable[[Record], object] = lambda _: None) -> None:
        """Blocks until the job ends, across restarts of the broker. Raises JobFailed."""
        self._read_history(job, arguments.to_function("on_record", on_record), follow=True)

    def abort(self, job: str) -> None:
        self._call(lib.fedmq_admin_abort, arguments.to_text("job", job))

    def resume(self, job: str) -> None:
        """Resumes a failed or aborted job from its saved model."""
        self._call(lib.fedmq_admin_resume, arguments.to_text("job", job))

    def delete(self, job: str) -> None:
        """Deletes a job that is not running, and all its saved data."""
        self._call(lib.fedmq_admin_delete, arguments.to_text("job", job))

    def fetch(self, job: str, name: str | None = None) -> Params:
        """Downloads the job's latest model, or the model saved under `name`."""
        names = arguments.to_text("job", job), arguments.to_optional_text("name", name)
        return create_views(self._call(lib.fedmq_admin_fetch, *names))

    def _read_history(self, job: str, on_record: Callable[[Record], object], follow: bool) -> None:
        user = ffi.new_handle(on_record)
        self._call(
            lib.fedmq_admin_history, arguments.to_text("job", job), follow, lib.on_history, user
        )

    def _call(self, function: Callable[..., Any], *values: Any) -> Any:
        with self._connection as admin:
            return call(function, admin, *values)
