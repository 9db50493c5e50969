"""Hold sternwheel to `transformers` and `peft` on real models, which it downloads (900 MB).

    pip install torch transformers peft
    cargo build --release && python scripts/check_language_models.py

It prints each gap beside its limit, and fails if any is too wide. It takes about ten minutes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

ROOT = Path(__file__).resolve().parent.parent
TEXT = ROOT / "LICENSE"
MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LENGTH, RATE = 5, 4, 64, 5e-5
PROMPT = "The licensor grants you"


class Checks:
    def __init__(self, binary: str, folder: Path) -> None:
        self.binary, self.folder, self.failures = binary, folder, 0

    def within(self, what: str, gap: float, limit: float) -> None:
        holds = gap <= limit
        self.failures += not holds
        print(f"  {what}: {gap:.1e} (limit {limit:.0e}){'' if holds else ' FAILED'}", flush=True)

    def run(self, *arguments: str) -> str:
        done = subprocess.run(
            [self.binary, *arguments], capture_output=True, text=True, check=False
        )
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    def job(self, command: str, model: str, *settings: str) -> str:
        usual = [f"model.pretrained={model}", f"data.path={TEXT}", "data.shuffle=false"]
        sizes = [f"data.batch_size={BATCH}", f"data.seq_len={LENGTH}", f"train.steps={STEPS}"]
        overrides = [f"--set={own}" for own in [*usual, *sizes, f"optimizer.lr={RATE}", *settings]]
        return self.run(*command.split(), "distilgpt2", *overrides)

    def losses(self, model: str, *settings: str) -> list[float]:
        log = self.folder / "log.jsonl"
        self.job("train", model, f"output.log={log}", "output.autosave=false", *settings)
        return [json.loads(line)["loss"] for line in log.read_text().splitlines()]

    def evaluate(self, model: str, path: Path, *settings: str) -> dict[str, float]:
        return json.loads(self.job("eval --json", model, f"data.eval_path={path}", *settings))


def load(name: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64).eval()


def loss_of(model: torch.nn.Module, samples: Tensor) -> Tensor:
    return cross_entropy(model(samples[:, :-1]).logits.transpose(1, 2), samples[:, 1:])


def widest(first: Tensor, second: Tensor) -> float:
    return (first - second).abs().max().item()


def check_training(checks: Checks, name: str) -> None:
    print(name)
    # AutoTokenizer drops the rule for digits that SmolLM2's tokenizer.json has.
    tokenizer, reference = PreTrainedTokenizerFast.from_pretrained(name), load(name)
    ids = tokenizer(TEXT.read_text(), add_special_tokens=False, verbose=False).input_ids
    samples = torch.tensor(ids).unfold(0, LENGTH + 1, LENGTH)
    optimizer, expected = torch.optim.AdamW(reference.parameters(), lr=RATE), []
    for batch in samples.split(BATCH)[:STEPS]:
        loss = loss_of(reference, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    tuned, merged, adapter = (str(checks.folder / own) for own in ("tuned", "merged", "adapter"))
    runs = []
    for stages in (1, 2, 4):
        runs.append(checks.losses(name, f"parallel.stages={stages}", f"output.model_dir={tuned}"))
        gap = max(abs(own - other) for own, other in zip(runs[-1], expected, strict=True))
        checks.within(f"losses on {stages} stages against float64", gap, 5e-5)
    checks.within("runs that differ from the first", sum(run != runs[0] for run in runs), 0)

    lora = ["model.lora_rank=4", "model.lora_alpha=16", "optimizer.lr=2e-3"]
    checks.losses(name, *lora, f"output.model_dir={merged}", f"output.adapter_dir={adapter}")
    with torch.no_grad():
        probe, exported = samples[-2:], load(tuned)
        gap = widest(
            exported(probe).logits.log_softmax(-1), reference(probe).logits.log_softmax(-1)
        )
        checks.within("the folder's log-probabilities against float64 training", gap, 2e-3)
        adapted = PeftModel.from_pretrained(load(name), adapter).eval()
        gap = widest(adapted(probe).logits, load(merged)(probe).logits)
        checks.within("the adapter's logits against the merged folder's", gap, 1e-3)
        for folder, model in ((tuned, exported), (adapter, adapted)):
            what = Path(folder).name
            loss = sum(loss_of(model, batch) * len(batch) for batch in samples.split(8)) / len(
                samples
            )
            gap = abs(checks.evaluate(folder, TEXT)["loss"] - float(loss))
            checks.within(f"{what}: our held-out loss against theirs", gap, 5e-5)
            saved = AutoTokenizer.from_pretrained(folder)
            inputs = saved(PROMPT, return_tensors="pt")
            theirs = saved.decode(model.generate(**inputs, max_new_tokens=12, do_sample=False)[0])
            ours = checks.run("generate", folder, "--prompt", PROMPT, "--max-tokens=12")
            checks.within(f"{what}: greedy texts that differ", ours != theirs + "\n", 0)


def check_chat(checks: Checks) -> None:
    print(CHAT_MODEL)
    tokenizer, model = AutoTokenizer.from_pretrained(CHAT_MODEL), load(CHAT_MODEL)
    turns = ["Name a river.", "The Mississippi.", "Und noch einen?", "Die Donau, 多瑙河."]
    roles = ["user", "assistant"] * 2
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)]

    def ids(count: int, invites: bool) -> list[int]:
        return tokenizer.apply_chat_template(messages[:count], add_generation_prompt=invites)[
            "input_ids"
        ]

    whole = torch.tensor(ids(4, False))
    scored = [
        at for turn in (1, 3) for at in range(len(ids(turn, True)), len(ids(turn + 1, False)))
    ]
    with torch.no_grad():
        loss = cross_entropy(model(whole[None]).logits[0, [at - 1 for at in scored]], whole[scored])
    path = checks.folder / "chat.jsonl"
    path.write_text(json.dumps({"messages": messages}))
    ours = checks.evaluate(CHAT_MODEL, path, "data.seq_len=128")
    checks.within("scored tokens too many or too few", abs(ours["tokens"] - len(scored)), 0)
    checks.within("the loss of the assistant's turns", abs(ours["loss"] - loss.item()), 5e-5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(ROOT / "target/release/sternwheel"))
    binary, failures = parser.parse_args().binary, 0
    for name in [*MODELS, CHAT_MODEL]:
        with tempfile.TemporaryDirectory() as folder:
            checks = Checks(binary, Path(folder))
            if name == CHAT_MODEL:
                check_chat(checks)
            else:
                check_training(checks, name)
            failures += checks.failures
    sys.exit(f"{failures} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
