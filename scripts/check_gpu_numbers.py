"""Hold a GPU's losses at real sizes to those of `transformers` on the same card.

Each model gets random weights, which both sides load, and takes a few steps of AdamW. The reference
is true float32. It needs a GPU, torch and transformers, and no network.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, GPT2Config, PretrainedConfig, Qwen2Config

ROOT = Path(__file__).resolve().parent.parent
# A rehearsal has an emulated GPU, so its models are small and transformers runs on the CPU.
IS_REHEARSAL = bool(os.environ.get("STERNWHEEL_REHEARSAL"))
DEVICE, STEPS, BATCH, LENGTH = ("cpu", 2, 2, 40) if IS_REHEARSAL else ("cuda", 5, 8, 1024)
RATE = 1e-4
# The widest gap in any step's loss.
LIMITS = {"f32": 1e-4, "bf16": 1e-2, "bf16-mixed": 1e-2, "fp16": 2e-3}


def gpt2(**sizes: int) -> PretrainedConfig:
    return GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **sizes)


def qwen(
    width: int, inner: int, heads: int, layers: int, vocabulary: int = 151936
) -> PretrainedConfig:
    return Qwen2Config(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=2,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
    )


MODELS = {
    "GPT-2 124M": gpt2(),
    "8 layers of Qwen2 0.5B's shape": qwen(896, 4864, heads=14, layers=8),
    "4 layers of Qwen2 1.5B's shape": qwen(1536, 8960, heads=12, layers=4),
}
SMALL_MODELS = {
    "A small GPT-2": gpt2(
        n_embd=64, n_head=1, n_layer=4, vocab_size=301, bos_token_id=0, eos_token_id=0
    ),
    "A small Qwen2": qwen(128, 256, heads=2, layers=4, vocabulary=304),
}


def write_text(folder: Path, vocabulary: int) -> Tensor:
    """Each word is a token. Low ones are commoner, so that there is something to learn."""
    ids = (
        (torch.rand(STEPS * BATCH * LENGTH + 1) ** 6 * vocabulary).long().clamp(max=vocabulary - 1)
    )
    # The end token is matched anywhere, so it must be no part of another word.
    words = {f"<{word}>": word for word in range(vocabulary)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "<0>"}
    tokenizer = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "text.txt").write_text(" ".join(f"<{word}>" for word in ids.tolist()))
    return ids.unfold(0, LENGTH + 1, LENGTH)


def reference_losses(model: torch.nn.Module, samples: Tensor) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.to(DEVICE).parameters(), lr=RATE), []
    for batch in samples.to(DEVICE).split(BATCH):
        total = 0.0
        for sample in batch:
            loss = cross_entropy(model(sample[None, :-1]).logits[0], sample[1:]) / BATCH
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
    return losses


def our_losses(binary: str, folder: Path, *settings: str) -> list[float]:
    job, log = folder / "job.toml", folder / "log.jsonl"
    job.write_text(f"""
        model.pretrained = "{folder}"
        data = {{ path = "text.txt", shuffle = false, batch_size = {BATCH}, seq_len = {LENGTH} }}
        optimizer = {{ kind = "adamw", lr = {RATE} }}
        parallel = {{ device = "cuda", microbatches = 2 }}
        train.steps = {STEPS}
        output = {{ log = "{log}", autosave = false }}
    """)
    command = [binary, "train", str(job), *(f"--set={setting}" for setting in settings)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=folder)
    if done.returncode:
        sys.exit(done.stderr)
    events = map(json.loads, log.read_text().splitlines())
    return [event["loss"] for event in events if event["event"] == "step"]


def check(binary: str, config: PretrainedConfig, folder: Path) -> int:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    expected = reference_losses(model, write_text(folder, config.vocab_size))
    print(f"  transformers: {expected[0]:.4f} to {expected[-1]:.4f}", flush=True)
    failures, runs = 0, {}
    for precision, limit in LIMITS.items():
        runs[precision] = our_losses(binary, folder, f"train.precision={precision}")
        gap = max(abs(a - b) for a, b in zip(runs[precision], expected, strict=True))
        failures += not gap <= limit
        print(f"  {precision}: {gap:.1e} (limit {limit:.0e})", flush=True)
    # The cut is named, since one that divided the head would round differently.
    layers = "transformer.h" if isinstance(config, GPT2Config) else "model.layers"
    names = json.dumps([f"{layers}.{layer}" for layer in (1, 2, 3)])
    cut = [
        "train.precision=bf16",
        "parallel.stages=2",
        "parallel.schedule=zb-v",
        f"parallel.cut={names}",
    ]
    keeps_bits = our_losses(binary, folder, *cut) == runs["bf16"]
    print(f"  bf16 on two stages: {'the same bits' if keeps_bits else 'OTHER BITS'}", flush=True)
    return failures + (not keeps_bits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(ROOT / "target/release/sternwheel"))
    binary, failures = str(Path(parser.parse_args().binary).resolve()), 0
    for name, config in (SMALL_MODELS if IS_REHEARSAL else MODELS).items():
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            failures += check(binary, config, Path(folder))
    sys.exit(f"{failures} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
