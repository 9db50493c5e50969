"""Write `families/`: a tiny model of each family with its features on, and what `transformers` finds.

Run it in this folder, with torch and transformers installed. A config names only what differs from its
family's defaults, so that those are checked too.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

FOLDER = Path("families")
TEXTS = ["The wheel turns, and the boat goes up the river. A pilot reads the water.", "The boat"]
SIZES = {
    "vocab_size": 131,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LATE = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "beta_fast": 2}
LONG = {"type": "su", "short_factor": [1.1, 2.0], "long_factor": [3.0, 9.0]}
# With the usual epsilon, a norm after a branch that is nearly empty would magnify rounding.
MILD = {"rms_norm_eps": 0.05}
GEMMA = MILD | {"head_dim": 6, "sliding_window": 4, "query_pre_attn_scalar": 2}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen2": LATE | {"rope_scaling": YARN, "rope_theta": 40.0, "head_dim": 8},
    "qwen3": LATE | {"head_dim": 6, "attention_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 3, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "gemma": {"head_dim": 6, "hidden_act": "gelu"},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.2, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2, "rope_local_base_freq": 5.0},
    "phi3": {
        "hidden_size": 16,
        "partial_rotary_factor": 0.5,
        "rope_scaling": LONG,
        "original_max_position_embeddings": 10,
        "pad_token_id": 1,
    },
    "smollm3": {
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 4,
        "pad_token_id": None,
    },
    "olmo2": MILD,
    "granite": {
        "embedding_multiplier": 2.0,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.5,
        "logits_scaling": 1.5,
        "mlp_bias": True,
    },
}


def write(name: str, keys: dict[str, Any], tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    folder = FOLDER / name
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": name} | SIZES | keys) + "\n")
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        drawn = 0.4 * torch.randn_like(parameter) + (parameter.data == 1)
        parameter.data = drawn.bfloat16()
    save_model(model, str(folder / "model.safetensors"))
    for parameter in model.parameters():
        parameter.data = parameter.data.double()

    # With no cache, so that every token is the likeliest after all that is before it.
    ids = tokenizer.encode("The wheel")
    while len(ids) < 24 and ids[-1] != tokenizer.eos_token_id:
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    greedy = tokenizer.decode(ids).removeprefix("<s> ").removesuffix("</s>")

    rows = [torch.tensor(tokenizer.encode(text + "</s>")) for text in TEXTS]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(labels.clamp(min=0), labels=labels).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {
        "losses": losses,
        "greedy": greedy,
        "new_tokens": 24 - len(tokenizer.encode("The wheel")),
    }


torch.manual_seed(0)
shutil.rmtree(FOLDER, ignore_errors=True)
FOLDER.mkdir()
(FOLDER / "lines.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
llamas = PreTrainedTokenizerFast.from_pretrained("language/llama")
expected = {name: write(name, keys, llamas) for name, keys in FAMILIES.items()}
(FOLDER / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")
