"""`chat-lora` in transformers and peft, in the fastest way that we have found on a CPU.

That is one sample at a time, so that nothing is padded, with logits only for the tokens that are scored. It
takes the JSONL file, and prints the mean time of the steps after the first, and the peak memory.
"""

import json
import resource
import sys
import time
import tomllib
from pathlib import Path

import peft
import torch
import transformers

job = tomllib.loads((Path(__file__).parent / "jobs/chat-lora.toml").read_text())
name, size = job["model"]["pretrained"], job["data"]["batch_size"]
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
llama = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
lora = peft.LoraConfig(
    r=job["model"]["lora_rank"],
    lora_alpha=job["model"]["lora_alpha"],
    target_modules=job["model"]["lora_targets"],
)
trained = [
    weight for weight in peft.get_peft_model(llama, lora).parameters() if weight.requires_grad
]
optimizer = torch.optim.AdamW(trained, lr=job["optimizer"]["lr"], fused=True)


def tokenize(line: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The inputs, and the reply's tokens, which the last of those predict."""
    messages = json.loads(line)["messages"]
    whole = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
    asked = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    return whole[:, :-1], whole[0, len(asked) :]


samples = [tokenize(line) for line in Path(sys.argv[1]).read_text().splitlines()]
ends = []
for first in range(0, job["train"]["steps"] * size, size):
    batch = samples[first : first + size]
    scored = sum(len(reply) for _, reply in batch)
    for ids, reply in batch:
        logits = llama(ids, use_cache=False, logits_to_keep=len(reply)).logits[0]
        (torch.nn.functional.cross_entropy(logits, reply, reduction="sum") / scored).backward()
    optimizer.step()
    optimizer.zero_grad()
    ends.append(time.perf_counter())
step_ms = 1000 * (ends[-1] - ends[0]) / (len(ends) - 1)
peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(json.dumps({"step_ms": step_ms, "peak_mib": peak_mib}))
