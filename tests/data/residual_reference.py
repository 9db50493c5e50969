"""Write a tiny residual network with group norms, and the gradients that PyTorch finds in float64.

Run it in this folder, with torch and safetensors installed.
"""

import torch
from safetensors.torch import save_file
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict(
    {
        "stem": nn.Conv2d(2, 6, 3, padding=1),
        "block": nn.ModuleDict({"norm": nn.GroupNorm(3, 6), "conv": nn.Conv2d(6, 6, 3, padding=1)}),
        "norm": nn.GroupNorm(1, 6),
        "head": nn.Linear(6, 4),
    }
)
for parameter in model.parameters():
    parameter.data = 0.3 * torch.randn_like(parameter) + (parameter.data == 1)
model.double()

images, labels = torch.randn(3, 2, 5, 4), torch.randint(4, (3,))
x = model.stem(images.double())
x = x + model.block.conv(model.block.norm(x).tanh())
loss = nn.functional.cross_entropy(model.head(model.norm(x.mean((2, 3)))), labels)
loss.backward()

tensors = {"x": images, "label": labels, "loss": loss.detach().float().view(1)}
for key, parameter in model.named_parameters():
    tensors[f"weight/{key}"] = parameter.data.float()
    tensors[f"gradient/{key}"] = parameter.grad.float()
save_file(tensors, "residual.safetensors")
