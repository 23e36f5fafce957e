"""The state that all groups of runs share during one call of `run` or `resume`."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable

from jaxrl.errors import warn
from jaxrl.runs.config.layers import Config
from jaxrl.runs.execute.stopping import Stop
from jaxrl.runs.output.tracking import Tracking
from jaxrl.runs.store.fine_tuning import Source
from jaxrl.runs.store.folder import Folder
from jaxrl.runs.store.logs import Logs, Row
from jaxrl.training.display import Display

Callback = Callable[[Row], object]


@dataclasses.dataclass
class Session:
    """The settings and outputs of one call. Only the first process has logs and writes files."""

    config: Config
    folder: Folder
    display: Display
    callback: Callback | None
    track: str | None = None  # the tracker that this call asked for
    logs: Logs | None = None
    tracking: Tracking | None = None
    stop: threading.Event = dataclasses.field(default_factory=threading.Event)
    raised: Exception | None = None  # the exception that the callback raised, if any

    @functools.cached_property
    def config_text(self) -> str:
        return self.config.to_toml()

    @functools.cached_property
    def warn(self) -> Callable[[str], None]:
        """A function that gives each warning once, however many groups it applies to."""
        return functools.cache(warn)

    @functools.cached_property
    def source(self) -> Source:
        assert self.config.run.init_from is not None
        return Source(self.config.run.init_from, self.warn)

    def log(self, rows: list[Row], steps_per_second: float) -> None:
        """Sends rows to the logs, the tracker and the callback.

        An exception from the callback requests a stop, and is held until the run is saved.
        """
        assert self.logs is not None
        timed = self.logs.write(rows, steps_per_second)
        if self.tracking is not None:
            self.tracking.write(timed)
        for row in timed:
            if self.callback is not None and isinstance(self.raised, Stop | None):
                try:
                    self.callback(row)
                except Exception as error:
                    self.raised = error
                    self.stop.set()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for each in (self.display.end, *(x.close for x in (self.logs, self.tracking) if x)):
                stack.callback(each)
