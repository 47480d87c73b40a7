"""A run as a step on another machine sees it. News travels through files in the shared store."""

import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from quantship.errors import RefusedError, refusal
from quantship.runner.attempt import Passed, attempt
from quantship.runner.results import Event, Finished, Listener, Started, StepResult, Working
from quantship.runner.run import Run
from quantship.system.files import read_json, write_json

NEWS_SECONDS = 0.5


class Relay:
    """Unlike a Run, it can be pickled."""

    def __init__(self, run: Run) -> None:
        self.plan, self._folder = run.plan, run.folder
        self._news = run.folder.path / "relay"
        self._news.mkdir()

    def attempt(self, id: str, passed: Mapping[str, Passed], watcher: Listener) -> Passed:
        """On the other machine."""
        if not self._news.is_dir():
            cause = f"{socket.gethostname()} does not see this store"
            raise refusal(cause, self.plan.store.root, "Mount it at the same path on every node.")
        sent = 0.0

        def send(event: Event) -> None:
            nonlocal sent
            if not isinstance(event, Working):
                write_json(self._news / f"{id}.json", event.result.to_json())
            elif time.monotonic() - sent > NEWS_SECONDS:
                write_json(self._news / f"{id}.progress", {"working": astuple(event)})
                sent = time.monotonic()
            watcher(event)

        before = self._result(id) or StepResult("skipped")
        return attempt(self.plan, self._folder, id, passed, before, send, self._stop.exists)

    def collect(self, run: Run) -> None:
        """On the run's own machine."""
        for id, known in run.results.items():
            if (result := self._result(id)) and result != known:
                run.hear((Started if result.status == "running" else Finished)(id, result))
            elif known.status == "running":
                with suppress(RefusedError):
                    run.hear(Working(*read_json(self._news / f"{id}.progress")["working"]))

    def stop(self) -> None:
        self._stop.touch()

    @property
    def _stop(self) -> Path:
        return self._news / ".stop"

    def _result(self, id: str) -> StepResult | None:
        file = self._news / f"{id}.json"
        return StepResult.from_json(read_json(file)) if file.exists() else None
