"""What the processes of a job tell each other. It goes through a trainer, and runs no code."""

import base64
import marshal
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._native import Trainer
from .errors import Unsupported


def share(trainer: Trainer, value: Any) -> list[Any]:
    """Every rank's value, which must be of the types that `marshal` writes."""
    texts = trainer.gather(base64.b64encode(marshal.dumps(value)).decode())
    return [marshal.loads(base64.b64decode(text)) for text in texts]


def from_first(
    trainer: Trainer,
    work: Callable[[Callable[[str], Tensor]], Any],
    weight: Callable[[str | None], Tensor | None],
) -> Any:
    """What rank 0's work returns or raises, on every rank.

    The work is given a function that fetches a weight. All ranks then call `weight`, the others with None.
    """

    def fetch(name: str) -> Tensor:
        share(trainer, ("fetch", None))
        tensor = weight(name)
        assert tensor is not None
        return tensor

    if trainer.rank == 0:
        try:
            result = work(fetch)
        except BaseException as error:
            share(trainer, (type(error).__name__, str(error)))
            raise
        share(trainer, ("done", result))
        return result
    while True:
        kind, result = share(trainer, ("", None))[0]
        if kind == "done":
            return result
        if kind != "fetch":
            known = {
                "Unsupported": Unsupported,
                "ValueError": ValueError,
                "KeyboardInterrupt": KeyboardInterrupt,
            }
            raise (
                known[kind](result)
                if kind in known
                else RuntimeError(f"{kind} on rank 0: {result}")
            )
        weight(None)
