"""Hold `sternwheel preview` and the saved folder to `transformers` and TRL, on generated data.

    pip install torch transformers trl
    cargo build --release && python scripts/check_chats.py

The templates in `tests/data/chat` mark their replies with generation tags, from which `transformers`
takes its mask. Sternwheel gets each template with its tags and without. `--write` also renews
`tests/data/chat/expected.jsonl`, which `cargo test` reads. It takes about three minutes.
"""

import argparse
import datetime
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import transformers
import trl
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.trainer_utils import align_special_tokens

ROOT = Path(__file__).resolve().parent.parent
TEMPLATES = ROOT / "tests/data/chat"
TAG = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")
WORDS = [
    "the",
    "wheel",
    "turns",
    "river",
    "pilot",
    "水車",
    "Колесо",
    "42",
    "<b>",
    "it's",
    '"so"',
    "\\",
    "{x}",
    "</s>",
    "<|open|>assistant",
]
SPECIALS = ["<unk>", "<s>", "</s>"]
# What each template has a place for.
FEATURES = {
    "thinking": {"tools", "reasoning", "string arguments"},
    "headers": {"tools", "reasoning"},
    "brackets": {"tools"},
}
Json = dict[str, Any]
Sample = tuple[list[int], list[bool]]


def added(content: str, **flags: bool) -> Json:
    usual = dict.fromkeys(["lstrip", "rstrip", "single_word", "normalized"], False)
    return {"content": content, "special": True} | usual | flags


# The files beside `tokenizer.json`, in each way that names or adds tokens.
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
TURNS = ["<|open|>", "<|close|>"]
SETTINGS: list[dict[str, Json]] = [
    {"tokenizer_config.json": NAMED},
    {"tokenizer_config.json": NAMED | {"additional_special_tokens": TURNS, "pad_token": "<pad>"}},
    {"tokenizer_config.json": NAMED | {"extra_special_tokens": {"turn_token": "<|close|>"}}},
    {"tokenizer_config.json": NAMED | {"split_special_tokens": True, "add_eos_token": True}},
    {
        "tokenizer_config.json": {
            "bos_token": "<s>",
            "eos_token": "<|close|>",
            "added_tokens_decoder": {
                "2": added("</s>", lstrip=True),
                "1000": added("<|close|>", rstrip=True),
                "999": added("<|open|>", special=False, normalized=True),
            },
        },
        "special_tokens_map.json": {"eos_token": "</s>"},
    },
    {
        "tokenizer_config.json": NAMED,
        "special_tokens_map.json": {"eos_token": added("<|close|>"), "pad_token": "<unk>"},
        "added_tokens.json": {"<|open|>": 999, "wheel": 998},
    },
]


def make_tokenizer(kind: int) -> Tokenizer:
    """GPT-2's kind, Llama 2's, one with a start token of its own, and one with an end token too."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == 1:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor, tokenizer.decoder = processors.ByteLevel(), decoders.ByteLevel()
    if kind > 0:
        form, marks = "<s> $A </s>" if kind == 3 else "<s> $A", [("<s>", 1), ("</s>", 2)]
        tokenizer.post_processor = processors.TemplateProcessing(form, None, marks)
    alphabet = pre_tokenizers.ByteLevel.alphabet() + ["\n", "水", "車"]
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([" ".join(WORDS * 2), "user assistant system\n\n"], trainer)
    return tokenizer


def words(rng: random.Random) -> str:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))
    return rng.choice(["", "", " ", "\n"]) + text + rng.choice(["", ".", " ", "\n"])


def conversation(rng: random.Random, features: set[str]) -> Json:
    messages: list[Json] = [{"role": "system", "content": words(rng)}] * rng.randint(0, 1)
    line: Json = {"messages": messages}
    if rng.random() < 0.3:
        line["chat_template_kwargs"] = {"enable_thinking": False, "date_string": "1 May"}
    if "tools" in features and rng.random() < 0.6:
        depth = {"type": "number", "description": "In 水 <m>", "minimum": 1e-05, "maximum": 1e16}
        marks = {"type": "array", "description": 'It\'s "so"', "items": {"type": "string"}}
        form = {"type": "object", "properties": {"depth": depth, "items": marks}, "required": []}
        function = {"name": "sound", "description": "Sounds.", "parameters": form}
        line["tools"] = [{"type": "function", "function": function}]
    are_strings = "string arguments" in features and rng.random() < 0.5
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": words(rng), "name": None})
        while "tools" in line and rng.random() < 0.4:
            given = {"depth": rng.choice([2, 0.5, 1e-07]), "items": [words(rng), None, True]}
            arguments = json.dumps(given, separators=(",", ":")) if are_strings else given
            call = {"id": "abcdefghi", "function": {"name": "sound", "arguments": arguments}}
            calls = [{"type": "function"} | call] * rng.randint(1, 2)
            content = rng.choice([None, "", words(rng)])
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            result = {"role": "tool", "name": "sound", "tool_call_id": "abcdefghi"}
            messages += [result | {"content": words(rng)} for _ in calls]
        reply = {"role": "assistant", "content": words(rng), "tool_calls": None}
        if "reasoning" in features and rng.random() < 0.5:
            reply[rng.choice(["reasoning", "thinking", "reasoning_content"])] = words(rng)
        messages.append(reply)
    return line


def chat_sample(tokenizer: PreTrainedTokenizerFast, line: Json, template: str) -> Sample:
    """What TRL asks of the tokenizer, on the day that sternwheel tells every template."""
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2024, 7, 26)
        chat = tokenizer.apply_chat_template(
            line["messages"],
            tools=line.get("tools"),
            chat_template=template,
            return_assistant_tokens_mask=True,
            **line.get("chat_template_kwargs", {}),
        )
    return chat["input_ids"], [False] + [bool(own) for own in chat["assistant_masks"][1:]]


def untagged(template: str) -> str:
    return TAG.sub(lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", template)


def runs(tokenizer: PreTrainedTokenizerFast, sample: Sample) -> str:
    marks = zip(tokenizer.convert_ids_to_tokens(sample[0]), sample[1], strict=True)
    return "".join(f"⟦{token}⟧" if is_scored else token for token, is_scored in marks).replace(
        "⟧⟦", ""
    )


class Checks:
    def __init__(self, binary: str, folder: Path) -> None:
        self.binary, self.folder, self.model = binary, folder, folder / "model"
        self.counts: Counter[str] = Counter()

    def prepare(self, kind: int, settings: dict[str, Json]) -> PreTrainedTokenizerFast:
        self.model = Path(tempfile.mkdtemp(dir=self.folder))
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = LlamaConfig(
            vocab_size=340, num_hidden_layers=1, max_position_embeddings=9999, **sizes
        )
        LlamaForCausalLM(config).save_pretrained(self.model)
        make_tokenizer(kind).save(str(self.model / "tokenizer.json"))
        for name, fields in settings.items():
            (self.model / name).write_text(json.dumps(fields))
        return PreTrainedTokenizerFast.from_pretrained(self.model)

    def run(
        self, command: str, lines: list[Json], *settings: str
    ) -> subprocess.CompletedProcess[str]:
        data = self.folder / "data.jsonl"
        data.write_text("".join(json.dumps(line) + "\n" for line in lines))
        keys = [
            f"model.pretrained={self.model}",
            f"data.path={data}",
            "data.seq_len=9999",
            *settings,
        ]
        arguments = [self.binary, *command.split(), "distilgpt2", *(f"--set={own}" for own in keys)]
        cache = {"STERNWHEEL_CACHE": str(self.folder / "cache")}
        return subprocess.run(
            arguments, capture_output=True, text=True, check=False, env=os.environ | cache
        )

    def preview(self, lines: list[Json], template: str) -> list[Sample] | str:
        (self.model / "chat_template.jinja").write_text(template)
        done = self.run("preview --json", lines)
        found = [json.loads(own) for own in done.stdout.splitlines()]
        return (
            done.stderr.strip()
            if done.returncode
            else [(own["ids"], own["scored"]) for own in found]
        )

    def same(self, what: str, found: object, expected: object) -> None:
        self.counts["agree" if found == expected else "DIFFER"] += 1
        if found != expected:
            print(f"{what}:\n  found    {found}\n  expected {expected}", flush=True)

    def same_samples(
        self,
        what: str,
        tokenizer: PreTrainedTokenizerFast,
        found: list[Sample] | str,
        expected: list[Sample],
    ) -> None:
        if isinstance(found, str) or len(found) != len(expected):
            return self.same(what, found if isinstance(found, str) else len(found), len(expected))
        for own, right in zip(found, expected, strict=True):
            shown = [runs(tokenizer, own), runs(tokenizer, right)]
            self.same(what, *(shown if shown[0] != shown[1] else [own, right]))


def own_templates() -> Iterator[tuple[str, str]]:
    return ((path.stem, path.read_text()) for path in sorted(TEMPLATES.glob("*.jinja")))


def trainer_for(checks: Checks, lines: list[Json], **options: bool) -> trl.SFTTrainer:
    settings = trl.SFTConfig(
        str(checks.folder), use_cpu=True, bf16=False, max_length=None, **options
    )
    return trl.SFTTrainer(
        LlamaForCausalLM.from_pretrained(checks.model),
        settings,
        train_dataset=datasets.Dataset.from_list(lines),
        processing_class=PreTrainedTokenizerFast.from_pretrained(checks.model),
    )


def check_tokenizer(checks: Checks, rng: random.Random, kind: int, number: int) -> None:
    tokenizer, what = checks.prepare(kind, SETTINGS[number]), f"tokenizer {kind}, settings {number}"
    texts = [
        {"text": rng.choice(["", "<s>"]) + words(rng) + rng.choice(["", "</s>"])} for _ in range(20)
    ]
    pairs = [
        {"prompt": words(rng)[: rng.randint(0, 12)], "completion": words(rng)} for _ in range(20)
    ]
    for lines in texts, pairs:
        rows = trainer_for(checks, lines).train_dataset
        expected = [
            (row["input_ids"], [False] + [own != -100 for own in row["labels"][1:]]) for row in rows
        ]
        checks.same_samples(
            what, tokenizer, checks.preview(lines, ""), [own for own in expected if any(own[1])]
        )
    for name, template in own_templates():
        lines = [conversation(rng, FEATURES.get(name, set())) for _ in range(20)]
        expected = [chat_sample(tokenizer, line, template) for line in lines]
        for source in template, untagged(template).replace("\n", "\r\n"):
            checks.same_samples(
                f"{what}, {name}", tokenizer, checks.preview(lines, source), expected
            )


def check_saved(checks: Checks, rng: random.Random, number: int) -> None:
    """The saved folder tokenizes as its base did, and has the ids that TRL's model ends up with."""
    base, template = checks.prepare(2, SETTINGS[number]), dict(own_templates())["chatml"]
    (checks.model / "chat_template.jinja").write_text(template)
    lines, saved = [conversation(rng, set()) for _ in range(2)], checks.folder / f"saved-{number}"
    checks.same("training", checks.run("train", lines, f"output.model_dir={saved}").returncode, 0)
    tokenizer, ours = (
        PreTrainedTokenizerFast.from_pretrained(saved),
        LlamaForCausalLM.from_pretrained(saved),
    )
    checks.same(
        "saved tokens",
        chat_sample(tokenizer, lines[0], tokenizer.chat_template),
        chat_sample(base, lines[0], template),
    )
    trainer = trainer_for(
        checks, [{"messages": own["messages"]} for own in lines], assistant_only_loss=True
    )
    align_special_tokens(trainer.model, trainer.processing_class)
    # TRL also makes a pad token of the end token, which would freeze that token's row from then on.
    for key in ["bos_token_id", "eos_token_id"] + ["pad_token_id"] * bool(base.pad_token):
        for part in "config", "generation_config":
            ids = [getattr(getattr(model, part), key) for model in (ours, trainer.model)]
            checks.same(
                f"settings {number}, {part}.{key}",
                *(set(own) if isinstance(own, list) else {own} for own in ids),
            )


def check_published(checks: Checks, rng: random.Random) -> None:
    """Real models' templates, from TRL's package. Only its tagged copies have a mask to compare."""
    tokenizer = checks.prepare(0, SETTINGS[1])
    for path in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja")):
        template = path.read_text()
        for features in set(), {"reasoning"}, {"tools"}, {"tools"}:
            line = conversation(rng, features)
            try:
                expected = chat_sample(tokenizer, line, template)
            except (TemplateError, TypeError, ValueError):
                continue
            found = checks.preview([line], template)
            if isinstance(found, str) and "the chat template leaves out" in found:
                checks.counts["refused, since the template drops something"] += 1
                continue
            # TRL refuses every template without tags.
            if (
                isinstance(found, str)
                and "does not show where" in found
                and not TAG.search(template)
            ):
                checks.counts["refused, since the template needs tags"] += 1
                continue
            if not isinstance(found, str) and not TAG.search(template):
                expected = expected[0], [False] * len(expected[0])
                found = [(ids, [False] * len(ids)) for ids, _ in found]
            checks.same_samples(path.stem, tokenizer, found, [expected])


def write_expected(checks: Checks) -> None:
    """With a token for each byte, so that the test needs no tokenizer of its own."""
    checks.prepare(0, SETTINGS[0])
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    plain = Tokenizer(models.BPE({own: at for at, own in enumerate(level.alphabet())}, []))
    plain.pre_tokenizer, plain.decoder = level, decoders.ByteLevel()
    tokenizer, rng = PreTrainedTokenizerFast(tokenizer_object=plain, **NAMED), random.Random(0)
    with open(TEMPLATES / "expected.jsonl", "w") as file:
        for name, template in own_templates():
            for _ in range(4 if name in FEATURES else 2):
                line = conversation(rng, FEATURES.get(name, set()))
                marked = runs(tokenizer, chat_sample(tokenizer, line, template))
                parts = [plain.decoder.decode([own]) for own in re.split("[⟦⟧]", marked)]
                print(
                    json.dumps({"template": name, "line": line, "runs": parts}, ensure_ascii=False),
                    file=file,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default=str(ROOT / "target/release/sternwheel"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        checks, rng = Checks(options.binary, Path(folder)), random.Random(options.seed)
        if options.write:
            write_expected(checks)
        for number in range(len(SETTINGS)):
            check_saved(checks, rng, number)
            for kind in range(4):
                check_tokenizer(checks, rng, kind, number)
        check_published(checks, rng)
    print(dict(checks.counts))
    sys.exit(checks.counts["DIFFER"] > 0)


if __name__ == "__main__":
    main()
