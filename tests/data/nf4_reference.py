"""Write `llama-nf4.safetensors`: the tiny Llama, with its dense layers as bitsandbytes holds them in NF4.

Run it in this folder, with torch, transformers and bitsandbytes installed.
"""

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("language/llama", dtype=torch.float32)
for layer in model.model.modules():
    if isinstance(layer, torch.nn.Linear):
        codes, state = quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4")
        layer.weight.data = dequantize_4bit(codes, state).contiguous()
save_model(model, "llama-nf4.safetensors")
