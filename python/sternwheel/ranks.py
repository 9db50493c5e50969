"""What the processes of a job tell each other. It goes through a trainer, and runs no code."""

import base64
import marshal
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ._native import Trainer
from .errors import Unsupported
from .tensors import as_bytes, checksum, from_bytes

CHUNK_BYTES = 4 << 20


def share(trainer: Trainer, value: Any) -> list[Any]:
    """Every rank's value, which must be of the types that `marshal` writes."""
    texts = trainer.gather(base64.b64encode(marshal.dumps(value)).decode())
    return [marshal.loads(base64.b64decode(text)) for text in texts]


def level(trainer: Trainer, tensors: list[Tensor]) -> None:
    """Gives every rank the values of rank 0, for a model that was made with no seed."""
    real = [x.detach() for x in tensors if type(x) in (Tensor, nn.Parameter) and not x.is_sparse]
    told = share(trainer, [(x.numel(), None if x.is_meta else checksum(x)) for x in real])
    if any([size for size, _ in own] != [size for size, _ in told[0]] for own in told):
        raise ValueError("the ranks have different models")
    for tensor, each in zip(real, zip(*told, strict=True), strict=True):
        if len({own for _, own in each} - {None}) < 2 or each[0][1] is None:
            continue
        data, parts = as_bytes(tensor) if trainer.rank == 0 else b"", []
        for at in range(0, tensor.nbytes, CHUNK_BYTES):
            parts.append(share(trainer, bytes(data[at : at + CHUNK_BYTES]))[0])
        tensor.copy_(from_bytes(b"".join(parts), tensor.dtype, tensor.shape))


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
