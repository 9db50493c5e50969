"""Where each of a model's tensors is: in the model, in a file, or at another rank."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._native import Checkpoint
from .errors import Unsupported
from .files import WeightFiles
from .tensors import map_tensors, tensors_in, wrap

# As the binding names the types that it trains.
TRAINED_TYPES = {torch.float32: "f32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class Remote(nn.Parameter):
    """A parameter that only other ranks have. Torch would ignore it in `x.add_(parameter)`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def marked(tensor: Tensor) -> Tensor:
            return tensor.as_subclass(cls) if tensor.is_meta and type(tensor) is Tensor else tensor

        with torch._C.DisableTorchFunctionSubclass():
            if not all(tensor.is_meta for tensor in tensors_in(args[:1])):
                raise Unsupported(
                    "this weight is on another rank; `state_dict()` of the pipeline has all of them"
                )
            return map_tensors(marked, func(*args, **(kwargs or {})))


class Rounded(nn.Parameter):
    """A parameter in 16 bits. An edit through `data` shows in its version, as any other does."""

    @property  # type: ignore[misc]
    def data(self) -> Tensor:  # type: ignore[override]
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


# The types of a parameter that is no library's own kind of tensor.
PLAIN_TYPES = (nn.Parameter, Remote, Rounded)


def put(tensor: Tensor, value: Tensor) -> None:
    """Points a parameter or buffer at other memory, so that the optimizer still knows it."""
    if type(tensor) in PLAIN_TYPES:
        tensor.__class__ = nn.Parameter
    if tensor.is_meta == value.is_meta:
        tensor.data = value
    else:
        other = Tensor._make_subclass(Tensor, value, tensor.requires_grad)
        torch._C._swap_tensor_impl(tensor, other)


def _check_model(model: nn.Module, trained: dict[str, nn.Parameter]) -> None:
    wrappers = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    for name, module in model.named_modules():
        is_compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
        is_compiled |= type(module).__module__.startswith("torch.jit")
        if is_compiled or isinstance(module, wrappers):
            raise Unsupported(
                f"`{name or 'the model'}` is compiled or wrapped ({type(module).__name__}); "
                "give the plain module"
            )
    addresses: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise Unsupported(f"`{name}` is lazy; run the model once before making the optimizer")
        is_plain = type(parameter) in PLAIN_TYPES and parameter.layout is torch.strided
        if name in trained and not (is_plain and parameter.dtype in TRAINED_TYPES):
            raise Unsupported(
                f"`{name}` is a {type(parameter).__name__} of {parameter.dtype}; only dense "
                "parameters of float32, float16 and bfloat16 can be trained"
            )
        if is_plain and parameter.numel() and not parameter.is_meta:
            first = addresses.setdefault(parameter.data_ptr(), name)
            if first != name and {first, name} & trained.keys():
                raise Unsupported(
                    f"`{first}` and `{name}` share their memory; to tie them, use one `Parameter` twice"
                )


class Weights:
    def __init__(
        self,
        model: nn.Module,
        trained: dict[str, nn.Parameter],
        path: str | os.PathLike[str] | None,
        narrow: torch.dtype | None,
    ) -> None:
        """`narrow` is the type in which the sections hold all floating-point parameters."""
        _check_model(model, trained)
        self.model, self.trained, self.narrow = model, trained, narrow
        self.parameters = dict(model.named_parameters())
        # Each as it was given, to go back to when the pipeline closes.
        self.origins = {name: (p.dtype, p.device) for name, p in self.parameters.items()}
        self.files = None if path is None else WeightFiles(path)
        self.keys: dict[str, str] = {}
        # What a pipeline that has not started will resume from.
        self.checkpoint: Checkpoint | None = None
        # The runtime's memory that the model's parameters point at, and their versions.
        self.lent: dict[str, tuple[Tensor, int]] = {}
        # Those that only other ranks have, and how to ask for one.
        self.remote: set[str] = set()
        self.fetch: Callable[[str], Tensor] | None = None
        self._frozen: dict[tuple[str, torch.device], Tensor] = {}
        self._frozen_stamp: list[tuple[int, int]] = []
        self._lock = threading.Lock()
        if self.files:
            self._load(self.files)
        self._compute_buffers()

    def _load(self, files: WeightFiles) -> None:
        """Loads all but the parameters on `meta`, which wait for their stage."""
        named = itertools.chain(
            self.model.named_parameters(remove_duplicate=False),
            self.model.named_buffers(remove_duplicate=False),
        )
        aliases: dict[Tensor, list[str]] = {}
        for name, tensor in named:
            aliases.setdefault(tensor, []).append(name)
        tensors = {names[0]: (names, tensor) for tensor, names in aliases.items()}
        self.keys = files.match(tensors)
        for name, parameter in self.parameters.items():
            if parameter.is_meta and name not in self.keys:
                raise ValueError(
                    f"weights: {files.path} has no `{name}`; the files must use the model's names"
                )
        for name, key in self.keys.items():
            tensor = tensors[name][1]
            if not tensor.is_meta:
                tensor.detach().copy_(files.read(key))
            elif name not in self.parameters:
                put(tensor, files.read(key).to(tensor.dtype))

    def _compute_buffers(self) -> None:
        """Has the model fill the buffers on `meta` that are in no file, such as a rotary table."""
        modules = dict(self.model.named_modules())
        for name, module in modules.items():
            empty = {key: b for key, b in module.named_buffers(recurse=False) if b.is_meta}
            if not empty:
                continue
            owners = [".".join(name.split(".")[:at]) for at in range(name.count(".") + 1, -1, -1)]
            fills = [getattr(modules[owner], "_init_weights", None) for owner in owners]
            fill = next(filter(None, fills), None)
            is_safe = all(parameter.is_meta for parameter in module.parameters())
            # A buffer that comes out the same from two fillings has been set.
            results = []
            for start in (0, 1):
                for buffer in empty.values():
                    put(buffer, torch.full(buffer.shape, start, dtype=buffer.dtype))
                if fill and is_safe:
                    fill(module)
                results.append({key: getattr(module, key).clone() for key in empty})
            for key, buffer in empty.items():
                if results[1][key].is_meta or not torch.equal(results[0][key], results[1][key]):
                    put(buffer, torch.empty_like(buffer, device="meta"))
                    raise Unsupported(
                        f"the buffer `{name}.{key}` is on `meta` and in no file of `weights`; "
                        "put only the parameters on `meta`"
                    )

    def dtype(self, name: str) -> torch.dtype:
        """The type in which sections hold a parameter."""
        given = self.origins[name][0]
        return self.narrow if self.narrow and given in TRAINED_TYPES else given

    def as_input(self, tensor: Tensor, device: torch.device) -> Tensor:
        """A copy of one of a batch's tensors, which the model may change."""
        dtype = self.narrow if self.narrow and tensor.dtype in TRAINED_TYPES else tensor.dtype
        if tensor.grad_fn:
            raise Unsupported("a tensor of the batch has a gradient, which would not be passed on")
        if tensor.requires_grad:
            return tensor.detach().to(device, dtype, copy=True).requires_grad_()
        return tensor.to(device, dtype, copy=True)

    def read(self, name: str) -> Tensor:
        """A parameter's present value. It may be the model's own memory."""
        parameter = self.parameters[name]
        if name in self.remote and self.fetch:
            return self.fetch(name)
        if not parameter.is_meta:
            return parameter.detach()
        if self.checkpoint and name in self.trained:
            return wrap(self.checkpoint.weight(name), torch.float32, parameter.shape)
        if not self.files:
            raise ValueError(f"`{name}` is on `meta`; give the pipeline `weights=FOLDER`")
        return self.files.read(self.keys[name]).to(parameter.dtype)

    def frozen(self, name: str, device: torch.device) -> Tensor:
        """A parameter that is not trained, for the sections on a device to share."""
        parameter, dtype = self.parameters[name], self.dtype(name)
        with self._lock:
            if parameter.is_meta and device.type == "cpu":
                put(parameter, self.read(name))
            if (parameter.device, parameter.dtype) == (device, dtype):
                return parameter if not parameter.requires_grad else nn.Parameter(parameter, False)
            if (name, device) not in self._frozen:
                self._frozen[name, device] = nn.Parameter(self.read(name).to(device, dtype), False)
                if device.type == "cuda":
                    torch.cuda.current_stream().synchronize()
            return self._frozen[name, device]

    def lend(self, name: str, memory: Tensor) -> None:
        put(self.trained[name], memory)
        if memory.dtype is not torch.float32:
            self.trained[name].__class__ = Rounded
        self.lent[name] = (memory, self.trained[name]._version)

    def gpus(self) -> set[torch.device]:
        """Those on which the caller may have work under way."""
        current = (
            [torch.device("cuda", torch.cuda.current_device())]
            if torch.cuda.is_initialized()
            else []
        )
        return {x.device for x in self.parameters.values() if x.is_cuda} or set(current)

    def stamp(self, names: Iterable[str]) -> list[tuple[int, int]]:
        """It changes whenever one of these parameters is edited or moved."""
        plain = (x for x in map(self.parameters.get, names) if type(x) is nn.Parameter)
        return [(x._version, x.data_ptr()) for x in plain if not (x.is_sparse or x.is_inference())]

    def forget_stale_copies(self) -> bool:
        """Returns whether a parameter that is not trained has changed since the last call."""
        stamp = self.stamp(name for name in self.parameters if name not in self.trained)
        is_stale, self._frozen_stamp = stamp != self._frozen_stamp, stamp
        if is_stale:
            self.forget_copies()
        return is_stale

    def take_edits(self) -> None:
        """Makes what the caller has assigned to a parameter the value that is trained."""
        for name, (memory, version) in self.lent.items():
            parameter = self.trained[name]
            has_moved = parameter.data_ptr() != memory.data_ptr()
            if memory.dtype is not torch.float32 and (has_moved or parameter._version != version):
                raise Unsupported(
                    f"`{name}` has been changed, but its master copy in float32 would overwrite that"
                )
            if has_moved:
                self.lend(name, memory.copy_(parameter.detach()))

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Refuses a model that reaches its own parameters where a section has put others."""
        for parameter in self.trained.values():
            parameter.grad = None
        yield
        reached = [name for name, parameter in self.trained.items() if parameter.grad is not None]
        if reached:
            raise Unsupported(
                f"the forward pass reaches `{reached[0]}` through a global, or through an object that is "
                "no module; keep it in a module's attribute"
            )

    def drop_remote(self) -> None:
        """Frees the trained parameters that no section of this process updates."""
        for name in self.trained.keys() - self.lent.keys() - self.remote:
            put(self.trained[name], torch.empty_like(self.trained[name], device="meta"))
            self.trained[name].__class__ = Remote
            self.remote.add(name)

    def forget_copies(self) -> None:
        self._frozen.clear()
