"""The data of each workload."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).resolve().parent


def mlp_tiny_data(folder: Path) -> list[str]:
    x = np.random.default_rng(0).standard_normal((32 * 64, 32), dtype=np.float32)
    path = folder / "mlp-tiny.safetensors"
    save_file({"x": x, "label": (x[:, 0] * x[:, 1] > 0).astype(np.int64)}, path)
    return [f"data.path={path}"]


def sparse_embed_data(folder: Path, rows: int = 1_000_000) -> list[str]:
    ids = np.random.default_rng(0).integers(rows, size=(64 * 512, 26))
    path = folder / f"sparse-embed-{rows}.safetensors"
    save_file({"ids": ids, "label": ids[:, 0] % 2}, path)
    return [f"data.path={path}", f"model.rows={rows}"]


def random_text(folder: Path) -> list[str]:
    letters = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz     ", dtype=np.uint8)
    path = folder / "random.txt"
    path.write_bytes(np.random.default_rng(0).choice(letters, 100_000).tobytes())
    return [f"data.path={path}"]


def random_words(folder: Path) -> list[str]:
    """As many tokens as GPT-2 has, with no download."""
    model = {"type": "WordLevel", "vocab": {str(at): at for at in range(50257)}, "unk_token": "0"}
    tokenizer, path = folder / "words.json", folder / "words.txt"
    tokenizer.write_text(json.dumps({"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}))
    path.write_text(" ".join(map(str, np.random.default_rng(0).integers(50257, size=2**17 + 1))))
    return [f"data.path={path}", f"data.tokenizer={tokenizer}"]


def uneven_chats(folder: Path) -> list[str]:
    """Exchanges whose lengths vary as real ones do, from about 40 to 400 tokens."""
    words, random = (HERE.parent / "LICENSE").read_text().split(), np.random.default_rng(0)

    def message(role: str, median: int) -> dict[str, str]:
        count = min(200, 2 + int(median * random.lognormal(sigma=0.7)))
        first = random.integers(len(words) - count)
        return {"role": role, "content": " ".join(words[first:][:count])}

    rows = ({"messages": [message("user", 25), message("assistant", 35)]} for _ in range(48))
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [f"data.path={folder / 'chats.jsonl'}"]


# Each workload has a job file in jobs/. This writes its data and returns the settings that name it.
WORKLOADS: dict[str, Callable[[Path], list[str]]] = {
    "mlp-tiny": mlp_tiny_data,
    "mnist-cnn": lambda _: [],
    "sparse-embed": sparse_embed_data,
    "gpt-small": random_text,
    "distilgpt2": random_text,
    "gpt2-124m": random_words,
    "chat-lora": uneven_chats,
}
