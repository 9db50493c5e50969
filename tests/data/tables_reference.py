"""Write `tables/`: two clean JSONL files, and the same rows as pandas, polars and `datasets` save them.

Run it in this folder, with those three installed.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import datasets
import pandas
import polars

FOLDER = Path("tables")
PAIRS: list[dict[str, Any]] = [
    {"prompt": 'He said "go"; up, the river\t?', "completion": " It's\nthe wheel\\n. "},
    {"prompt": "水車, 007", "completion": "007"},
    {"prompt": "NA", "completion": '[{"name": "boat"}]'},
]
CALL = {"type": "function", "function": {"name": "sound", "arguments": {"depth": 2.5}}}
CHATS: list[dict[str, Any]] = [
    {
        "messages": [
            {"role": "user", "content": 'It\'s "deep"?\n\\n\x07\u200b 水 None'},
            {"role": "assistant", "content": "} {", "tool_calls": [CALL]},
        ]
    },
    {"messages": [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Up."}]},
]

shutil.rmtree(FOLDER, ignore_errors=True)
for name, rows in {"pairs": PAIRS, "chats": CHATS}.items():
    folder = FOLDER / name
    folder.mkdir(parents=True)
    (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    frame = pandas.DataFrame(rows, index=range(10, 10 - len(rows), -1))
    frame.to_csv(folder / "pandas.csv")
    frame.to_csv(folder / "pandas.tsv.gz", sep="\t", index=False)
    frame.to_csv(folder / "pandas-utf16.txt", sep="\t", encoding="utf-16", lineterminator="\r\n")
    frame.rename(columns=str.title).to_csv(folder / "titled.csv", sep=";", encoding="utf-8-sig")
    for orient in ("columns", "records", "index", "split", "table"):
        frame.to_json(folder / f"pandas-{orient}.json", orient=orient, indent=orient == "records")
    frame.to_parquet(folder / "pandas.parquet.gz", compression="gzip", row_group_size=1)
    polars.DataFrame(rows).write_parquet(folder / "polars.parquet")
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(folder / "datasets.parquet")
    dataset.to_csv(folder / "datasets.csv")
    dataset.to_json(folder / "datasets.json")

# Its dictionary holds the one text once.
repeated = pandas.Categorical.from_codes([0] * 20_000, ["a" * 500_000])
pandas.DataFrame({"text": repeated}).to_parquet(FOLDER / "bomb.parquet", compression="zstd")
