"""Checks the Python package on pretrained models, which it downloads from the Hugging Face Hub.

`check_pytorch.py losses` fine-tunes three of them beside plain PyTorch. `check_pytorch.py memory` trains
GPT-2 from `meta` with a process for each of four stages, and compares each one's peak with plain PyTorch's.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import sternwheel
import torch
import transformers
from huggingface_hub import snapshot_download

STEPS = 10
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
Batch = dict[str, torch.Tensor]


def sentences(step: int) -> list[str]:
    lines = (Path(__file__).parent.parent / "README.md").read_text().splitlines()
    long = [line[: 60 + 7 * (at % 9)] for at, line in enumerate(lines) if len(line) > 60]
    return [long[(6 * step + at) % len(long)] for at in range(6)]


def t5() -> tuple[Any, Iterator[Batch]]:
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batch(texts: list[str]) -> Batch:
        labels = tokenizer(
            [text[::2] for text in texts], padding=True, return_tensors="pt"
        ).input_ids
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return {**inputs, "labels": labels.masked_fill(labels == 0, -100)}

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0.0)
    return model, (batch(sentences(step)) for step in range(STEPS))


def vit() -> tuple[Any, Iterator[Batch]]:
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    images, labels = torch.rand(STEPS, 3, 3, 224, 224), torch.randint(1000, (STEPS, 3))
    return model, ({"pixel_values": x, "labels": y} for x, y in zip(images, labels, strict=True))


def smollm2() -> tuple[Any, Iterator[Batch]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)

    def batch(texts: list[str]) -> Batch:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return {**inputs, "labels": inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)}

    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    )
    return model, (batch(sentences(step)) for step in range(STEPS))


def plain_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    optimizer.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    return loss.item()


def compare_losses(make: Callable[[], tuple[Any, Iterator[Batch]]]) -> bool:
    torch.manual_seed(0)
    model, batches = make()
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5)
    expected = [plain_step(model, optimizer, batch) for batch in batches]

    torch.manual_seed(0)
    model, batches = make()
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5)
    with sternwheel.Pipeline(model, optimizer, stages=2, microbatches=3) as pipe:
        found = [pipe.step(**(last := batch)) for batch in batches]
        tuned, cut = pipe.evaluate(**last), pipe.cut
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        kind = peft.AutoPeftModelForCausalLM if make is smollm2 else type(model)
        loaded = kind.from_pretrained(folder, dtype=torch.float32)(**last).loss.item()
    worst = max(abs(one - other) for one, other in zip(found, expected, strict=True))
    print(
        f"{make.__name__}, cut at {cut}: losses differ by {worst:.1e}, and by {abs(loaded - tuned):.1e} once saved"
    )
    # Plain PyTorch differs from itself by 3e-4 on T5, if only the order of the samples changes.
    return worst < 1e-3 and abs(loaded - tuned) < 1e-5


def peak_mib() -> int:
    # `getrusage` would start from the peak of the process that started this one.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def train_gpt2(folder: str, is_plain: bool) -> None:
    torch.manual_seed(0)
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50257, (3, 8, 128))]
    if is_plain:
        model = transformers.GPT2LMHeadModel.from_pretrained(folder).train()
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in batches:
            plain_step(model, optimizer, batch)
    else:
        with torch.device("meta"):
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(folder))
        with sternwheel.Pipeline(
            model, torch.optim.AdamW(model.parameters()), weights=folder
        ) as pipe:
            for batch in batches:
                pipe.step(**batch)
    print(peak_mib())


def compare_memory() -> bool:
    folder = snapshot_download(GPT2, allow_patterns=["config.json", "model.safetensors"])

    def peaks(*words: str) -> list[int]:
        lines = subprocess.check_output([sys.executable, *words], text=True).splitlines()
        return [int(line.split()[-1]) for line in sorted(lines)]

    idle = "import torch; print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024)"
    (base,), (plain,) = peaks("-c", idle), peaks(__file__, "plain", folder)
    ranks = peaks(
        "-m", "sternwheel", "launch", "--procs=4", "--", sys.executable, __file__, "rank", folder
    )
    shares = [(rank - base) / (plain - base) for rank in ranks]
    print(
        f"Beyond `import torch`, plain PyTorch needs {plain - base} MiB, and the ranks need",
        *(f"{x:.0%}" for x in shares),
    )
    return max(shares) < 0.5


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["losses"]:
            sys.exit(False in [compare_losses(make) for make in (t5, vit, smollm2)])
        case ["memory"]:
            sys.exit(not compare_memory())
        case ["plain" | "rank" as task, folder]:
            train_gpt2(folder, task == "plain")
        case _:
            sys.exit(__doc__)
