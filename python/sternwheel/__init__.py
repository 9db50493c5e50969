"""Pipeline-parallel training for any PyTorch model, with plain PyTorch's results.

pipe = sternwheel.Pipeline(model, optimizer, stages=2, microbatches=8)
for batch in loader:
    loss = pipe.step(**batch)
"""

# A module may import only those to its right:
#
#   pipeline > driver > engine > section > replay > cut, checks > survey > the rest

from typing import TYPE_CHECKING, Any

from ._native import VERSION as __version__
from .errors import Unsupported

if TYPE_CHECKING:
    from .pipeline import Pipeline

__all__ = ["Pipeline", "Unsupported", "__version__"]


def __getattr__(name: str) -> Any:
    # The `sternwheel` command should not wait for torch to load.
    if name == "Pipeline":
        from .pipeline import Pipeline

        return Pipeline
    raise AttributeError(f"module 'sternwheel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
