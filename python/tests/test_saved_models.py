"""What the command saves of each family loads in transformers and peft, with the loss that it reported."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

DATA = Path(__file__).parents[2] / "tests/data"
FAMILIES = json.loads((DATA / "families/expected.json").read_text())
TEMPLATE = "{% for m in messages %}<|a|><|b|><|c|><|d|><|e|><|f|>{{ m.content }}<|end|>{% endfor %}"


def train(family: str, folder: Path, *settings: str) -> float:
    """Returns the last held-out loss."""
    shutil.copytree(DATA / "families" / family, folder / "base")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DATA / "language/llama" / name, folder / "base")
    lines = DATA / "families/lines.jsonl"
    usual = ["model.pretrained=base", f"data.path={lines}", f"data.eval_path={lines}"]
    usual += ["optimizer.lr=0.01", "output.log=log", "parallel.device=cpu"]
    usual += ["output.adapter_dir=adapter", "output.model_dir=merged"]
    flags = [f"--set={setting}" for setting in (*usual, *settings)]
    subprocess.run(
        [sys.executable, "-m", "sternwheel", "train", "chat", *flags], cwd=folder, check=True
    )
    return json.loads((folder / "log").read_text().splitlines()[-1])["loss"]


def assert_both_load(folder: Path, expected: float) -> None:
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder / "merged")
    lines = map(json.loads, (DATA / "families/lines.jsonl").read_text().splitlines())
    rows = [torch.tensor(tokenizer.encode(line["text"] + "</s>")) for line in lines]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained(folder / "merged", **options),
        peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", **options),
    ):
        assert model(labels.clamp(min=0), labels=labels).loss.item() == pytest.approx(
            expected, abs=1e-5
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_in_shards(family: str, tmp_path: Path) -> None:
    assert_both_load(tmp_path, train(family, tmp_path, "output.shard_gb=5e-6"))


@pytest.mark.parametrize("family", ["gemma2", "mistral"])
def test_new_tokens(family: str, tmp_path: Path) -> None:
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    assert_both_load(tmp_path, train(family, tmp_path, "data.chat_template=own.jinja"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": ""}])["input_ids"]
    assert tokenizer.convert_ids_to_tokens(ids) == [f"<|{name}|>" for name in [*"abcdef", "end"]]
    # The tokenizer had 126, and the table 131 rows.
    assert sorted(ids) == list(range(126, 133))
