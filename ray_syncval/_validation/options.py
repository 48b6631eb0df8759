"""The options of `validate`, and what they mean for each of several sets."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ray_syncval._base.errors import SetupError
from ray_syncval._base.log import warning_names
from ray_syncval._sharding.options import DataOptions
from ray_syncval._validation.loop import Step


@dataclass(frozen=True)
class PassOptions:
    """The options of `validate` that shape a pass. Those of `DataOptions` may be dicts by set."""

    step: Step | None = None
    presharded: bool | Mapping[str, bool | None] | None = None
    progress: bool = True
    expected_rows: int | Mapping[str, int | None] | None = None
    max_batches: int | Mapping[str, int | None] | None = None
    data_parallel: Any = None
    keep_rows: Any = None  # For the observers.
    ignore_warnings: Collection[str] = ()

    def by_set(self, data: Any) -> dict[str | None, DataOptions]:
        """Check the options, and give each set's. Data that is one set has the name None."""
        if self.step is not None and not callable(self.step):
            raise SetupError(f"`step` must be a function of (model, batch), not {self.step!r}.")
        warning_names(self.ignore_warnings)
        names = _set_names(data)
        given = {option: getattr(self, option) for option in _DATA_OPTIONS}
        for option, value in given.items():
            if isinstance(value, Mapping) and (unknown := [n for n in value if n not in names]):
                sets = "one set" if names == [None] else f"the sets {names}"
                raise SetupError(
                    f"`{option}` names the set {unknown[0]!r}, but the data is {sets}."
                )
        found = {
            name: DataOptions(
                **{k: v.get(name) if isinstance(v, Mapping) else v for k, v in given.items()}
            )
            for name in names
        }
        for options in found.values():
            options.check()
        return found


_DATA_OPTIONS = [field.name for field in fields(DataOptions)]


def _set_names(data: Any) -> list[str | None]:
    if not isinstance(data, Mapping):
        return [None]
    if not data or not all(isinstance(name, str) for name in data):
        raise SetupError(
            "The data is a dict, so it must hold sets under names that are strings, as in "
            f"{{'val': val_loader, 'test': test_loader}}. Its keys are {list(data)[:8]}."
        )
    return list(data)
