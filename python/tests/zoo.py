"""Small models with batches, each of which tries a pipeline in another way.

`EXACT[name]()` gives a model and three batches, the same every time. No model in `MIXING` can be trained
exactly in microbatches; each comes with words that its refusal must have.
"""

import random
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

Batch = dict[str, Any]
Case = Callable[[], tuple[nn.Module, list[Batch]]]

WIDTH, CLASSES, WORDS = 8, 4, 47
EXACT: dict[str, Case] = {}
MIXING: dict[str, tuple[Case, str]] = {}


def case(build: Callable[[], nn.Module], draw: Callable[[int, int], Batch]) -> Case:
    def make() -> tuple[nn.Module, list[Batch]]:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            return build().train(), [draw(*shape) for shape in ((9, 6), (13, 10), (7, 8))]

    return make


def points(samples: int, _: int) -> Batch:
    return {"x": torch.randn(samples, WIDTH), "y": torch.randint(CLASSES, (samples,))}


def partly_labelled(samples: int, length: int) -> Batch:
    """The first samples have no label, so that a whole microbatch has none."""
    batch = points(samples, length)
    batch["y"][:4] = -100
    return batch


def pictures(samples: int, length: int) -> Batch:
    x = torch.randn(samples, 3, 4 * length, 4 * length)
    return {"x": x, "y": torch.randint(CLASSES, (samples,))}


def squares(samples: int, _: int) -> Batch:
    return pictures(samples, 8)


def texts(samples: int, length: int) -> Batch:
    mask = torch.arange(length) < torch.randint(2, length + 1, (samples, 1))
    ids = torch.randint(3, WORDS, (samples, length)) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def layer() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Net(nn.Module):
    """Four layers and a head. `body` runs the layers, and `loss` scores the logits."""

    def __init__(
        self,
        body: Callable[["Net", Tensor], Tensor] | None = None,
        loss: Callable[["Net", Tensor, Tensor], Tensor] | None = None,
        block: Callable[[], nn.Module] = layer,
        **parts: object,
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(block() for _ in range(4))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.body = body or Net.in_turn
        self.loss = loss or (lambda _, logits, y: F.cross_entropy(logits, y))
        for name, part in parts.items():
            if type(part) is Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def in_turn(self, x: Tensor) -> Tensor:
        for each in self.layers:
            x = each(x)
        return x

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.loss(self, self.head(self.body(self, x)), y)


# Losses


def errors(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits, y, reduction="none")


def per_sample(_: Net, logits: Tensor, y: Tensor) -> Tensor:
    total = 0
    for at in range(len(y)):
        total = total + logits[at].pow(2).mean()
    return total / len(y)


def guarded_term(_: Net, logits: Tensor, y: Tensor) -> Tensor:
    loss = logits.pow(2).mean()
    if (y >= 0).any():
        loss = loss + F.cross_entropy(logits[y >= 0], y[y >= 0])
    return loss


def dice(_: Net, logits: Tensor, y: Tensor) -> Tensor:
    found, wanted = logits.sigmoid(), F.one_hot(y.abs() % CLASSES, CLASSES)
    return 1 - (2 * (found * wanted).sum() + 1) / (found.sum() + wanted.sum() + 1)


def squared(x: Tensor) -> Tensor:
    return x.pow(2).sum()


def penalty(net: Net) -> Tensor:
    return 0.01 * sum(parameter.pow(2).sum() for parameter in net.parameters())


CLASS_WEIGHTS = [0.3, 1.0, 2.2, 6.0]
LOSSES: dict[str, Callable[[Net, Tensor, Tensor], Tensor]] = {
    "ignored labels": lambda _, z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    "class weights": lambda _, z, y: F.cross_entropy(z, y, z.new_tensor(CLASS_WEIGHTS)),
    "sum": lambda _, z, y: 0.1 * F.cross_entropy(z, y, reduction="sum"),
    "two sums": lambda _, z, y: (errors(z, y).sum() + z.abs().sum()) / 20,
    "mean": lambda _, z, y: -errors(z, y).neg().mean(),
    "mean of some": lambda _, z, y: errors(z, y)[y >= 0].mean(),
    "sum over a count": lambda _, z, y: errors(z, y).sum() / (y >= 0).sum(),
    "sum over a clamped count": lambda _, z, y: errors(z, y).sum() / (y >= 0).sum().clamp(min=1),
    "sum over an item": lambda _, z, y: errors(z, y).sum() / max(1, (y >= 0).sum().item()),
    "sum over a length": lambda _, z, y: errors(z, y).sum() / z.shape[0],
    "sum over elements": lambda _, z, y: z.pow(2).sum() / z.numel() + 1,
    "sum times a reciprocal": lambda _, z, y: (1 / len(z)) * errors(z, y).sum(),
    "normalised weights": lambda _, z, y: (
        errors(z, y) * ((y >= 0) / ((y >= 0).sum() + 1e-9))
    ).sum(),
    "loop over samples": per_sample,
    "sum over a floored length": lambda _, z, y: errors(z, y).sum() / max(1, len(y[y >= 0])),
    "sum of all over a count of some": lambda _, z, y: z.pow(2).sum() / (y >= 0).sum(),
    "sum of all over an item": lambda _, z, y: z.pow(2).sum() / (y >= 0).sum().item(),
    "mean and then sum": lambda _, z, y: z.pow(2).mean(0).sum(),
    "sum and then mean": lambda _, z, y: 0.1 * z.pow(2).sum(0).mean(),
    "division and then sum": lambda _, z, y: (errors(z, y) / len(y)).sum(),
    "mean times a length": lambda _, z, y: 0.1 * z.pow(2).mean() * len(y),
    "dot product": lambda _, z, y: errors(z, y).dot(y + 101.0) / (y + 101.0).sum(),
    "mean of numbers": lambda _, z, y: errors(z, y).where(y >= 0, torch.nan).nanmean(),
    "penalty over a length": lambda net, z, y: z.pow(2).mean() + penalty(net) / len(y),
    "one helper for both": lambda net, z, y: squared(z) / len(z) + 1e-3 * squared(net.head.weight),
    "two means": lambda _, z, y: F.cross_entropy(z, y) + 0.3 * z.pow(2).mean(),
    "mean and sum": lambda _, z, y: F.cross_entropy(z, y) + 0.01 * z.abs().sum(),
    "guarded term": guarded_term,
    "root of a mean": lambda _, z, y: F.mse_loss(z, torch.ones_like(z)).sqrt(),
    "dice": dice,
    "mean and penalty": lambda net, z, y: F.cross_entropy(z, y) + penalty(net),
    "sum and penalty": lambda net, z, y: 0.1 * errors(z, y).sum() + penalty(net),
    "batchmean": lambda _, z, y: F.kl_div(
        z.log_softmax(1), z.detach().flip(1).softmax(1), reduction="batchmean"
    ),
    "soft labels": lambda _, z, y: F.cross_entropy(z, z.detach().flip(1).softmax(1)),
    "margin": lambda _, z, y: F.multi_margin_loss(z, y.abs() % CLASSES),
    "binary": lambda _, z, y: F.binary_cross_entropy_with_logits(z[:, 0], (y > 1).float()),
}
for name, loss in LOSSES.items():
    EXACT[name] = case(lambda loss=loss: Net(loss=loss), partly_labelled)


# Ways through a model


def skips(net: Net, x: Tensor) -> Tensor:
    first = net.layers[0](x)
    return net.layers[3](net.layers[2](net.layers[1](first))) + first * x


def reuses(net: Net, x: Tensor) -> Tensor:
    return net.layers[0](net.in_turn(x)) @ net.layers[1][0].weight


def edits_in_place(net: Net, x: Tensor) -> Tensor:
    x.mul_(0.5)
    y = net.layers[0](x) + 0
    for each in net.layers[1:]:
        y += each(y.clone())
        y[:, 0] = x[:, 1]
    return y


def reads_numbers(net: Net, x: Tensor) -> Tensor:
    for each in net.layers:
        x = each(x) * net.gain.item() + x.new_tensor(np.asarray(net.gain.tolist()))
    return x


class Flip(torch.autograd.Function):
    @staticmethod
    def forward(_: object, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(_: object, gradient: Tensor) -> Tensor:
        return -2 * gradient


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(_: object, x: Tensor) -> Tensor:
        return torch.from_numpy(0.5 * x.detach().cpu().numpy()).to(x.device)

    @staticmethod
    def backward(_: object, gradient: Tensor) -> Tensor:
        return 0.5 * gradient


def between(function: Callable[[Tensor], Tensor]) -> Callable[[Net, Tensor], Tensor]:
    def body(net: Net, x: Tensor) -> Tensor:
        for each in net.layers:
            x = function(each(x))
        return x

    return body


def checkpointed(**options: bool) -> Callable[[Net, Tensor], Tensor]:
    def body(net: Net, x: Tensor) -> Tensor:
        x = net.layers[0](x)
        for each in net.layers[1:]:
            x = checkpoint(each, x, **options)
        return x

    return body


def in_segments(net: Net, x: Tensor) -> Tensor:
    return checkpoint_sequential(list(net.layers), 2, x, use_reentrant=False)


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, 5)
        self.experts = nn.ModuleList(layer() for _ in range(5))

    def forward(self, x: Tensor) -> Tensor:
        weight, pick = self.gate(x).softmax(-1).max(-1)
        for number in pick.unique().tolist():
            rows = (pick == number).nonzero()[:, 0]
            x = x.index_add(0, rows, weight[rows, None] * self.experts[number](x[rows]))
        return x


class Remembers(nn.Linear):
    def __init__(self) -> None:
        super().__init__(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        self.inner = super().forward(x)
        return self.inner.tanh()


def with_a_hook() -> nn.Module:
    net = Net(loss=lambda net, z, y: F.cross_entropy(z, y) + net.kept.pop().pow(2).mean(), kept=[])
    net.layers[0][0].register_forward_hook(lambda _module, _inputs, out: net.kept.append(out))
    return net


def warms_up(net: Net, x: Tensor) -> Tensor:
    net.calls += 1
    net.clock.add_(0.25)
    return net.in_turn(x * net.calls / 3) * net.clock


def with_other_counters() -> nn.Module:
    def body(net: Net, x: Tensor) -> Tensor:
        net.counts["calls"] += 1
        net.helper.calls += 1
        net.clock += 1
        return net.in_turn(x * net.counts["calls"] / 3) * net.clock / (net.helper.calls + 1)

    net = Net(body, counts={"calls": 0}, helper=SimpleNamespace(calls=0))
    net.clock = torch.tensor(0.0)
    return net


def with_an_average() -> nn.Module:
    """Its first update changes nothing."""

    def body(net: Net, x: Tensor) -> Tensor:
        x = net.in_turn(x)
        net.average.lerp_(net.layers[3][0].bias.detach(), 0.5)
        return x + net.average

    net = Net(body, average=torch.zeros(WIDTH))
    net.average.copy_(net.layers[3][0].bias.detach())
    return net


def with_features_outside() -> nn.Module:
    features = {}
    net = Net(lambda net, x: net.in_turn(x) + features["first"])
    net.layers[0].register_forward_hook(lambda _module, _inputs, out: features.update(first=out))
    return net


def hooks_itself(net: Net, x: Tensor) -> Tensor:
    if not net.is_hooked:
        net.layers[0].register_forward_hook(lambda _module, _inputs, out: 2 * out)
        net.is_hooked = True
    return net.in_turn(x)


def with_frozen_parts() -> nn.Module:
    net = Net(spare=nn.Linear(2, 2))
    net.layers[0].requires_grad_(False)
    net.layers[2][0].bias.requires_grad_(False)
    return net


def mixed_types(net: Net, x: Tensor) -> Tensor:
    signs, order, wide = (
        x > 0,
        x.argsort(1).int(),
        torch.view_as_complex(x.double().unflatten(1, (-1, 2))),
    )
    return (
        net.in_turn(x).gather(1, order.long()) * signs + torch.view_as_real(wide).flatten(1).float()
    )


class Tagger(nn.Module):
    """Sparse gradients, a tied head, and an LSTM, which keeps a list of its own weights."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH, sparse=True)
        self.second = nn.Embedding(WORDS, WIDTH)
        self.rnns = nn.ModuleList(nn.LSTM(WIDTH, WIDTH, batch_first=True) for _ in range(3))

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        x, state = self.table(input_ids) + self.second(attention_mask), None
        for rnn in self.rnns:
            x, state = rnn(x, state)
        return {"loss": F.cross_entropy(F.linear(x, self.second.weight).mT, labels)}


def spectral() -> nn.Module:
    return nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))


WAYS: dict[str, Callable[[], nn.Module]] = {
    "plain": Net,
    "skip connections": lambda: Net(skips),
    "reused module": lambda: Net(reuses),
    "in place": lambda: Net(edits_in_place),
    "numbers from tensors": lambda: Net(reads_numbers, gain=torch.tensor(0.9)),
    "custom function": lambda: Net(between(Flip.apply)),
    "custom function in numpy": lambda: Net(between(ThroughNumpy.apply)),
    "checkpoint": lambda: Net(checkpointed(use_reentrant=False)),
    "reentrant checkpoint": lambda: Net(checkpointed(use_reentrant=True)),
    "checkpointed segments": lambda: Net(in_segments),
    "experts": lambda: Net(block=Experts),
    "tensor left on a block": lambda: Net(
        lambda net, x: net.in_turn(x) + net.layers[0].inner, block=Remembers
    ),
    "hook": with_a_hook,
    "counters": lambda: Net(warms_up, calls=0, clock=torch.tensor(0.5)),
    "counters in a dict, a helper and a plain tensor": with_other_counters,
    "average of weights": with_an_average,
    "hook into a closure": with_features_outside,
    "hooks that come with the first pass": lambda: Net(hooks_itself, is_hooked=False),
    "scaled by a maximum": lambda: Net(lambda net, x: net.in_turn(x / x.abs().max())),
    "spectral norm": lambda: Net(block=spectral),
    "frozen and unused": with_frozen_parts,
    "other types": lambda: Net(mixed_types),
    "learned weight of a loss": lambda: Net(
        loss=lambda net, z, y: (F.cross_entropy(z, y) + z.pow(2).mean()) * net.s.exp() - net.s,
        s=nn.Parameter(torch.tensor(0.2)),
    ),
}
EXACT |= {name: case(build, points) for name, build in WAYS.items()}
EXACT["sparse, tied and recurrent"] = case(Tagger, texts)


def contrastive(_: Net, logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits @ logits.tanh().T, torch.arange(len(y), device=y.device))


def averages(net: Net, x: Tensor) -> Tensor:
    net.average.lerp_(x.mean(0), 0.1)
    return net.in_turn(x)


class NormalisedGradient(Flip):
    @staticmethod
    def backward(_: object, gradient: Tensor) -> Tensor:
        return gradient / gradient.norm()


def balanced(_: Net, z: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(z, y) + 1e-6 * z.softmax(1).mean(0).pow(2).sum()


MIXERS: dict[str, tuple[Callable[[], nn.Module], str]] = {
    "batch norm": (
        lambda: Net(block=lambda: nn.Sequential(layer(), nn.BatchNorm1d(WIDTH))),
        "layers.0.1",
    ),
    "contrastive": (lambda: Net(loss=contrastive), "each sample against the others"),
    "balancing term": (lambda: Net(loss=balanced), "`mean`.*balanced"),
    "centred": (lambda: Net(between(lambda x: x - 1e-4 * x.mean())), "`mean`"),
    "largest error": (lambda: Net(loss=lambda _, z, y: z.pow(2).mean() + 1e-3 * z.max()), "`max`"),
    "scaled by a median": (
        lambda: Net(between(lambda x: x / x.detach().abs().median())),
        "`median`",
    ),
    "a chain of maxima": (lambda: Net(between(lambda x: x / x.detach().abs().max())), "`max`"),
    "bounded by a maximum": (lambda: Net(between(lambda x: x / x.max().clamp(min=9))), "`max`"),
    "running average": (lambda: Net(averages, average=torch.zeros(WIDTH)), "`average`"),
    "normalised gradient": (lambda: Net(between(NormalisedGradient.apply)), "gradient"),
}
MIXING |= {name: (case(build, points), words) for name, (build, words) in MIXERS.items()}


def drops_layers(net: Net, x: Tensor) -> Tensor:
    for each in net.layers:
        if random.random() > 0.3:
            x = x + F.dropout(each(x), 0.2, net.training)
    return x


# Models of transformers, timm and peft


def of_transformers(kind: str, **settings: object) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        model = getattr(transformers, kind)
        config = model.config_class(**settings)
        for key, value in vars(config).items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        return model(config)

    return build


def of_timm(name: str, **settings: object) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import timm

        net = Net(
            lambda net, x: net.inner(x),
            inner=timm.create_model(name, num_classes=WIDTH, **settings),
        )
        del net.layers
        return net

    return build


def with_lora() -> nn.Module:
    import peft

    base = of_transformers("Qwen2ForCausalLM", **DECODER)()
    base.gradient_checkpointing_enable()
    base.enable_input_require_grads()
    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(base, settings)


def relabelled(draw: Callable[[int, int], Batch], **names: str) -> Callable[[int, int], Batch]:
    return lambda *shape: {names.get(key, key): value for key, value in draw(*shape).items()}


def translations(samples: int, length: int) -> Batch:
    return texts(samples, length) | {"labels": texts(samples, length - 3)["labels"]}


def spans(samples: int, length: int) -> Batch:
    ends = {key: torch.randint(2, (samples,)) for key in ("start_positions", "end_positions")}
    return {key: value for key, value in texts(samples, length).items() if key != "labels"} | ends


def sounds(samples: int, length: int) -> Batch:
    return {
        "input_features": torch.randn(samples, 4, 16),
        "labels": texts(samples, length)["labels"],
    }


TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
DECODER = TOKENS | SIZES | {"num_key_value_heads": 1, "head_dim": 8}
SIDES = {"d_model": 16, "decoder_start_token_id": 1} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
images = relabelled(squares, x="pixel_values", y="labels")
PUBLISHED: dict[str, tuple[Callable[[], nn.Module], Callable[[int, int], Batch]]] = {
    "gpt2": (of_transformers("GPT2LMHeadModel", **TOKENS, n_embd=16, n_layer=3, n_head=2), texts),
    "mistral": (of_transformers("MistralForCausalLM", **DECODER, sliding_window=3), texts),
    "gemma3": (of_transformers("Gemma3ForCausalLM", **DECODER), texts),
    "phi3": (of_transformers("Phi3ForCausalLM", **DECODER), texts),
    "opt": (
        of_transformers("OPTForCausalLM", **TOKENS, **SIZES, ffn_dim=24, word_embed_proj_dim=8),
        texts,
    ),
    "bloom": (
        of_transformers("BloomForCausalLM", **TOKENS, hidden_size=16, n_layer=3, n_head=2),
        texts,
    ),
    "mamba": (
        of_transformers("MambaForCausalLM", **TOKENS, hidden_size=16, num_hidden_layers=3),
        texts,
    ),
    "qwen3 with experts": (
        of_transformers(
            "Qwen3MoeForCausalLM",
            **DECODER,
            num_experts=4,
            num_experts_per_tok=2,
            moe_intermediate_size=8,
        ),
        texts,
    ),
    "albert": (of_transformers("AlbertForMaskedLM", **TOKENS, **SIZES, embedding_size=8), texts),
    "deberta": (of_transformers("DebertaV2ForMaskedLM", **TOKENS, **SIZES), texts),
    "roberta": (of_transformers("RobertaForQuestionAnswering", **TOKENS, **SIZES), spans),
    "mt5": (
        of_transformers(
            "MT5ForConditionalGeneration",
            **TOKENS,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
        ),
        translations,
    ),
    "whisper": (
        of_transformers(
            "WhisperForConditionalGeneration",
            **TOKENS,
            **SIDES,
            num_mel_bins=4,
            max_source_positions=8,
        ),
        sounds,
    ),
    "swin": (
        of_transformers(
            "SwinForImageClassification",
            image_size=32,
            embed_dim=8,
            depths=[2, 2],
            num_heads=[1, 2],
            window_size=4,
            num_labels=CLASSES,
        ),
        images,
    ),
    "lora with checkpoints": (with_lora, texts),
    "timm vit": (of_timm("vit_tiny_patch16_224", img_size=32, embed_dim=12, depth=3), squares),
    "timm mixer": (of_timm("test_mambaout"), squares),
    "timm group-norm efficientnet": (of_timm("test_efficientnet_gn"), pictures),
    "timm nfnet": (of_timm("test_nfnet"), pictures),
}
EXACT |= {name: case(*parts) for name, parts in PUBLISHED.items()}
