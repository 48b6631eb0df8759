"""How long a call may wait and how much it may send."""

import math
from dataclasses import dataclass, replace
from numbers import Real

from ray_syncval._base.errors import SetupError


@dataclass(frozen=True)
class Limits:
    timeout: float = 1800.0
    max_exchange_bytes: int = 2 * 2**30
    max_report_bytes: int = 2**20

    def override(self, **given: float | None) -> "Limits":
        """A copy with each limit that is not None replaced."""
        chosen = {name: value for name, value in given.items() if value is not None}
        for name, value in chosen.items():
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
                unit = "seconds" if name == "timeout" else "bytes"
                raise SetupError(f"`{name}` must be a positive number of {unit}, not {value!r}.")
        return replace(self, **chosen) if chosen else self  # type: ignore[arg-type]
