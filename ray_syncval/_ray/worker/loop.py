"""The function that a worker runs: the user's loop inside a `Session`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray_syncval._base.errors import describe
from ray_syncval._exchange.connection import Connection, FixedConnection
from ray_syncval._exchange.layout import RunLayout
from ray_syncval._ray.context import RankContext, set_context
from ray_syncval._ray.messages import WorkerSettings
from ray_syncval._ray.worker.gate import ReportGate, TrialStopped
from ray_syncval._ray.worker.session import Session


@dataclass(frozen=True)
class WrappedLoop:
    loop: Callable[[], object]
    settings: WorkerSettings
    config: dict[str, Any]
    gate: ReportGate | None = None  # The worker's actor adds its own.

    def __call__(self) -> object:
        assert self.gate is not None
        self.gate.begin()
        channel = Connection().channel()
        make_group = self.settings.data_parallel
        layout = RunLayout(make_group and partial(make_group, self.config))
        context = RankContext(FixedConnection(channel), self.settings.limits, layout=layout)
        set_context(context)
        farewell, failed, session = "has returned from the training function.", False, None
        try:
            session = Session(context, self.settings, self.config, self.gate)
            set_context(session.context)
            with session.watching(), suppress(TrialStopped):
                return self.loop()
            return None
        except BaseException as error:
            farewell, failed = f"has failed with {describe(error)}", True
            raise
        finally:
            if channel is not None:
                channel.leave(farewell)
            try:
                if session is not None:
                    session.close(failed=failed)
            finally:
                self.gate.end()
