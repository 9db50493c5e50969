"""The package's one exception of its own."""


class Unsupported(Exception):
    """A model, optimizer or batch for which a pipeline would not give plain PyTorch's result.

    The message names the module, call or option. The step that raised it has changed no weight.
    """


Unsupported.__module__ = "sternwheel"
