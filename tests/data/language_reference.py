"""Write `language/`: two tiny pretrained models, data for them, and what `transformers` finds.

Run it in this folder, with torch, transformers and peft installed.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

FOLDER = Path("language")
TEXT = """The wheel turns, and the boat goes up the river.\r
Колесо вертится. 水車が回る。 The river goes down, and the wheel turns on.

A pilot reads the water, and the boat goes where the pilot reads.
"""
CALL = {"function": {"name": "sound", "arguments": {"where": "<bow>", "times": [1, 2]}}}
LINES: list[dict[str, Any]] = [
    {"prompt": "What turns?", "completion": " The wheel."},
    {"text": "水車が回る。"},
    {"prompt": "", "completion": "The boat goes up the river, and the river goes down."},
    {
        "messages": [
            {"role": "system", "content": "Be a pilot."},
            {"role": "user", "content": "How deep?"},
            {"role": "assistant", "content": " Колесо. ", "tool_calls": [CALL]},
            {"role": "user", "content": "And now?"},
            {"role": "assistant", "content": "The river goes down."},
        ]
    },
    {"prompt": "The pilot reads the water, and", "completion": ""},
]
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
        {{ raise_exception('no such role') }}
    {% endif %}
{{ message.role.upper() }}:
    {% if message.role == 'assistant' %}
        {% generation %}
{{ message.content.strip() }}{% for call in message.tool_calls %}{{ call | tojson }}{% endfor %}
{{ eos_token }}{% endgeneration %}
    {% else %}
{{ message.content }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}
ASSISTANT:
{% endif %}"""


def tokenizer_for(kind: str) -> PreTrainedTokenizerFast:
    """GPT-2's splits the text into words. Llama 2's takes it as one, and has a start token."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor, tokenizer.decoder = processors.ByteLevel(), decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=126, special_tokens=specials, show_progress=False)
    others = [json.dumps(LINES, ensure_ascii=False), "SYSTEM USER ASSISTANT", "aa " * 9]
    tokenizer.train_from_iterator([TEXT, *others], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def sample_of(
    tokenizer: PreTrainedTokenizerFast, line: dict[str, Any]
) -> tuple[list[int], list[int]]:
    """Its ids, and 1 for each that is scored."""
    if "messages" in line:
        chat = tokenizer.apply_chat_template(line["messages"], return_assistant_tokens_mask=True)
        return chat["input_ids"], chat["assistant_masks"]
    # As TRL does it: one text, scored from where it parts from the prompt's own tokens.
    prompt, rest = line.get("prompt", ""), line.get("completion", line.get("text"))
    ids = tokenizer.encode(prompt + rest + tokenizer.eos_token)
    given = len(os.path.commonprefix([ids, tokenizer.encode(prompt)]))
    return ids, [0] * given + [1] * (len(ids) - given)


def mean_loss(
    model: torch.nn.Module, samples: list[tuple[list[int], list[int]]]
) -> tuple[torch.Tensor, int]:
    total, count = torch.zeros((), dtype=torch.float64), 0
    for ids, marks in samples:
        tokens, scored = torch.tensor(ids), torch.tensor(marks[1:]).bool()
        logits = model(tokens[None, :-1]).logits[0]
        total = total + cross_entropy(logits[scored], tokens[1:][scored], reduction="sum")
        count += int(scored.sum())
    return total / count, count


def findings(
    model: torch.nn.Module, tokenizer: PreTrainedTokenizerFast, gradients: Path | None
) -> dict[str, Any]:
    ids = tokenizer.encode((FOLDER / "text.txt").read_text(), add_special_tokens=False)
    pieces = [(piece.tolist(), [1] * 9) for piece in torch.tensor(ids).unfold(0, 9, 8)]
    loss, count = mean_loss(model, [sample_of(tokenizer, line) for line in LINES])
    if gradients:
        loss.backward()
        save_file({key: own.grad.float() for key, own in model.named_parameters()}, gradients)
    prompt = torch.tensor([tokenizer.encode("The wheel")])
    greedy = model.generate(input_ids=prompt, max_new_tokens=10, do_sample=False)[0]
    return {
        "jsonl_loss": loss.item(),
        "jsonl_tokens": count,
        "text_loss": mean_loss(model, pieces)[0].item(),
        "greedy": tokenizer.decode(greedy).removeprefix("<s> "),
    }


def write(kind: str, config: PreTrainedConfig, dtype: torch.dtype, shard: str) -> dict[str, Any]:
    tokenizer, model = tokenizer_for(kind), AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data = 0.3 * torch.randn_like(parameter) + (parameter.data == 1)
    model.to(dtype).save_pretrained(FOLDER / kind, max_shard_size=shard)
    tokenizer.save_pretrained(FOLDER / kind)
    compact = json.loads((FOLDER / kind / "tokenizer.json").read_text())
    (FOLDER / kind / "tokenizer.json").write_text(json.dumps(compact, ensure_ascii=False))

    model = AutoModelForCausalLM.from_pretrained(FOLDER / kind, dtype=torch.float64).eval()
    found = {kind: findings(model, tokenizer, FOLDER / f"{kind}-gradients.safetensors")}
    lora = LoraConfig(r=2, lora_alpha=5, init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
    adapted = get_peft_model(model, lora).eval()
    adapted.save_pretrained(FOLDER / f"{kind}-adapter")
    (FOLDER / f"{kind}-adapter/README.md").unlink()
    return found | {f"{kind}-adapter": findings(adapted, tokenizer, None)}


torch.manual_seed(0)
shutil.rmtree(FOLDER, ignore_errors=True)
FOLDER.mkdir()
(FOLDER / "text.txt").write_bytes(TEXT.encode())
with open(FOLDER / "lines.jsonl", "w") as file:
    file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
shared: dict[str, Any] = {"vocab_size": 131, "bos_token_id": 1, "eos_token_id": 2}
gpt2 = GPT2Config(n_positions=200, n_embd=12, n_layer=2, n_head=3, **shared)
rope = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
llama = LlamaConfig(
    hidden_size=12,
    head_dim=8,
    intermediate_size=20,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    rope_parameters={"rope_type": "llama3", "original_max_position_embeddings": 64, **rope},
    **shared,
)
expected = write("gpt2", gpt2, torch.float16, "1MB") | write("llama", llama, torch.bfloat16, "9KB")
(FOLDER / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")
