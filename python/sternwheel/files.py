"""A model's weights in safetensors files, read one at a time."""

import json
import os
from collections import defaultdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor


def _endings(name: str) -> list[str]:
    """A name and its shorter endings, longest first. An adapter's wrapper is not part of it."""
    parts = [part for part in name.split(".") if part != "base_layer"]
    return [name] + [".".join(parts[at:]) for at in range(len(parts) - 1)]


class WeightFiles:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        index = self.path / "model.safetensors.index.json"
        if index.is_file():
            shards = json.loads(index.read_bytes())["weight_map"].values()
            files = [self.path / name for name in sorted(set(shards))]
        elif (self.path / "model.safetensors").is_file():
            files = [self.path / "model.safetensors"]
        else:
            files = [self.path] if self.path.is_file() else sorted(self.path.glob("*.safetensors"))
        if not files:
            raise FileNotFoundError(f"weights: there is no safetensors file at {self.path}")
        self.stored: dict[str, tuple[Path, list[int]]] = {}
        self.by_ending = defaultdict(set)
        for file in files:
            try:
                opened = safe_open(file, "pt")
            except SafetensorError as cause:
                raise OSError(
                    f"weights: {file} is not a whole safetensors file ({cause})"
                ) from None
            for key in opened.offset_keys():
                if key in self.stored:
                    raise ValueError(f"weights: `{key}` is in {self.stored[key][0]} and in {file}")
                self.stored[key] = (file, opened.get_slice(key).get_shape())
                for ending in _endings(key):
                    self.by_ending[ending].add(key)

    def match(self, tensors: dict[str, tuple[list[str], Tensor]]) -> dict[str, str]:
        """The key of each tensor that the files have, given all its names.

        A model with a head has its body's names behind a prefix, and files may have them with or
        without it.
        """
        keys = {}
        for name, (aliases, _) in tensors.items():
            shorter = (end for alias in aliases for end in _endings(alias) if end in self.stored)
            longer = {key for alias in aliases for key in self.by_ending.get(alias, ())}
            key = max(shorter, key=len, default=longer.pop() if len(longer) == 1 else None)
            if key is not None:
                keys[name] = key
        claims = defaultdict(list)
        for name, key in keys.items():
            claims[key].append(name)
        for key, names in claims.items():
            # Only the name with the least before it is the one that was meant.
            for name in sorted(names, key=lambda name: name.count("."))[1:]:
                if key not in tensors[name][0]:
                    del keys[name]
        for name, key in keys.items():
            stored, wanted = self.stored[key][1], list(tensors[name][1].shape)
            if stored != wanted:
                raise ValueError(f"weights: `{key}` is {stored}, but `{name}` is {wanted}")
        if not keys:
            raise ValueError(f"weights: {self.path} has none of this model's tensors")
        return keys

    def read(self, key: str) -> Tensor:
        # The file is mapped anew, and copied, so that its pages do not stay in this process.
        return safe_open(self.stored[key][0], "pt").get_tensor(key).clone()
