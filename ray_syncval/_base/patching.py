"""Changes to other people's objects that last for one block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def replaced(holder: Any, **attributes: Any) -> Iterator[None]:
    """Set plain attributes of a module, class or object, and put back what was there."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            own = dict(vars(holder))
            setattr(holder, name, value)
            if name in own:
                undo.callback(setattr, holder, name, own[name])
            else:
                undo.callback(delattr, holder, name)
        yield
