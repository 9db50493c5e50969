"""Weight gradients of dense layers, as products that go straight into the accumulators.

That saves a pass over each weight's size, and lets a zero-bubble schedule put them off.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A weight's accumulator, and two factors whose product is to be added to it.
Product = tuple[Tensor, Tensor, Tensor]


# A smaller weight gains less from this than the detour through Python costs, unless it is postponed.
WORTHWHILE_ELEMENTS = 1 << 16


class Products:
    """A section's. They are added at once, unless there is a list to postpone them to."""

    postponed: list[Product] | None = None

    def add(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if self.postponed is not None:
            self.postponed.append((total, left, right))
        elif left.dtype is total.dtype:
            total.addmm_(left.T, right)
        else:
            total.add_(left.T @ right)


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Tensor | None, is_linear: bool) -> Tensor:
        factor = weight.detach().to(x.dtype)
        factor = factor.T if is_linear else factor
        ctx.save_for_backward(x, factor)
        ctx.weight, ctx.is_linear = weight, is_linear
        return x @ factor if bias is None else torch.addmm(bias, x, factor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        x, factor = ctx.saved_tensors
        left, right = (gradient, x.detach()) if ctx.is_linear else (x.detach(), gradient)
        ctx.weight.products.add(ctx.weight.accumulator, left, right)
        needs_x, _, needs_bias, _ = ctx.needs_input_grad
        of_x = gradient @ factor.T if needs_x else None
        return of_x, None, gradient.sum(0) if needs_bias else None, None


class DenseWeight(nn.Parameter):
    """A matrix whose gradient from `F.linear` or `torch.addmm` goes through `products`."""

    products: Products
    accumulator: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass():
            if func is F.embedding and not kwargs["scale_grad_by_freq"]:
                # Its rows are then added to the accumulator, with no whole table of zeros between.
                kwargs["sparse"] = True
            product = None
            if func is F.linear and not kwargs:
                product = _dense(args[0], args[1], args[2] if len(args) > 2 else None, True)
            elif func is torch.addmm and not kwargs:
                product = _dense(args[1], args[2], args[0], False)
            return func(*args, **(kwargs or {})) if product is None else product


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None, is_linear: bool) -> Tensor | None:
    """None for whatever is better left to torch."""
    is_plain = type(x) is Tensor and x.layout is torch.strided and not x.is_nested and x.numel() > 0
    is_plain = is_plain and (bias is None or bias.dim() == 1)
    if not (is_plain and type(weight) is DenseWeight and weight.requires_grad):
        return None
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    elif x.dtype is not weight.dtype:
        return None
    y = _Dense.apply(x.reshape(-1, x.shape[-1]), weight, bias, is_linear)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], -1)
