"""Names the places in Python code that call torch, alike in every process."""

import functools
import hashlib
import itertools
import os
from types import CodeType, FrameType

import torch
from torch.overrides import handle_torch_function

# It comes to a mode like any call, but every section must make it.
SET_GRAD = torch._C._set_grad_enabled
_DISPATCH = handle_torch_function.__code__
# By a code object's id and an instruction. The code is kept, so that its id stays its own.
_sites: dict[int, int] = {}
_codes: list[CodeType] = []
_places: dict[int, str] = {}


def number_for(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


@functools.cache
def variant(site: int, case: str) -> int:
    """A site of its own for one case at a site, which is checked when it first comes up."""
    return number_for(f"{site} {case}")


def site_of(frame: FrameType) -> int:
    """The site of the call that this frame has passed to a mode."""
    if frame.f_code is _DISPATCH:
        frame = frame.f_back.f_back  # type: ignore[assignment, union-attr]
    code = frame.f_code
    key = (id(code) << 24) + frame.f_lasti
    site = _sites.get(key)
    if site is None:
        # Python moves a call to a neighbouring instruction as it warms up, but not in the source.
        position = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
        site = number_for(f"{os.path.basename(code.co_filename)} {code.co_qualname} {position}")
        _codes.append(code)
        _sites[key], _places[site] = site, f"{code.co_qualname}, {code.co_filename}:{position[0]}"
    return site


def place_of(site: int) -> str:
    """The function, file and line of a site that this process has met."""
    return _places[site]
