"""Hold a GPU's losses at real sizes to those of `transformers` on the same card.

Each model gets random weights, which both sides load, and takes a few steps of AdamW. The reference
is true float32. It needs a GPU, torch and transformers, and no network.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, PretrainedConfig

ROOT = Path(__file__).resolve().parent.parent
STEPS, BATCH, LENGTH, RATE = 5, 8, 1024, 1e-4
# The widest gap in any step's loss.
LIMITS = {"f32": 1e-4, "bf16": 1e-2, "bf16-mixed": 1e-2, "fp16": 2e-3}


def llama(width: int, inner: int, heads: int, layers: int) -> PretrainedConfig:
    return LlamaConfig(
        vocab_size=151936,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=2,
        num_hidden_layers=layers,
        attention_bias=True,
        tie_word_embeddings=True,
    )


MODELS = {
    "GPT-2 124M": GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0),
    "8 layers of Qwen2 0.5B's shape": llama(896, 4864, heads=14, layers=8),
    "4 layers of Qwen2 1.5B's shape": llama(1536, 8960, heads=12, layers=4),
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
    optimizer, losses = torch.optim.AdamW(model.cuda().parameters(), lr=RATE), []
    for batch in samples.cuda().split(BATCH):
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
    with torch.device("cuda"):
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
    cut = ["train.precision=bf16", "parallel.stages=3", "parallel.schedule=zb-v"]
    keeps_bits = our_losses(binary, folder, *cut) == runs["bf16"]
    print(f"  bf16 on three stages: {'the same bits' if keeps_bits else 'OTHER BITS'}", flush=True)
    return failures + (not keeps_bits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(ROOT / "target/release/sternwheel"))
    binary, failures = str(Path(parser.parse_args().binary).resolve()), 0
    for name, config in MODELS.items():
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            failures += check(binary, config, Path(folder))
    sys.exit(f"{failures} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
