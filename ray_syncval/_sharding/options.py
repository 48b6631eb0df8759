"""What the user says about the data."""

from dataclasses import dataclass
from numbers import Integral

from ray_syncval._base.errors import SetupError


@dataclass(frozen=True)
class DataOptions:
    """The options of `validate` that concern the data."""

    presharded: bool | None = None
    expected_rows: int | None = None
    max_batches: int | None = None

    def check(self) -> None:
        if self.presharded not in (None, True, False):
            raise SetupError(f"`presharded` must be True, False or None, not {self.presharded!r}.")
        for name in ("expected_rows", "max_batches"):
            value = getattr(self, name)
            is_count = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (is_count and value > 0):
                raise SetupError(f"`{name}` must be a whole number above 0 or None, not {value!r}.")

    def facts(self) -> dict[str, str]:
        """Those given, which must be the same on every rank."""
        given = {"expected_rows": self.expected_rows, "max_batches": self.max_batches}
        return {"their options": ", ".join(f"{k}={v}" for k, v in given.items() if v) or "none"}
