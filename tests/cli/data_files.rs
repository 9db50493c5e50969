//! Samples in every format and form give the tokens of clean JSONL.

use crate::support::*;
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value as Json, json};
use std::io::Write;

fn preview(folder: &Folder, settings: &str) -> String {
    folder
        .succeed(&format!("preview job.toml --json model.pretrained=language/llama {settings}"))
        .stdout
}

fn of_rows(folder: &Folder, rows: &[Json], settings: &str) -> String {
    folder.write("rows.jsonl", Vec::from_iter(rows.iter().map(Json::to_string)).join("\n"));
    preview(folder, &format!("data.path=rows.jsonl {settings}"))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::best());
    packed.write_all(bytes).unwrap();
    packed.finish().unwrap()
}

fn turns(said: &[(&str, &str)]) -> Json {
    said.iter().map(|(role, content)| json!({ "role": role, "content": content })).collect()
}

#[test]
fn files_as_libraries_write_them() {
    let folder = Folder::with_language_models();
    folder.copy(&target::root().join("tests/data/tables"), ".");
    // This tokenizer loses no character.
    let lossless = "model.pretrained=wide data.tokenizer=bytes data.chat_template=language/llama/chat_template.jinja";
    folder.write("wide/config.json", r#"{"model_type": "llama"}"#);
    for set in ["pairs", "chats"] {
        let clean = preview(&folder, &format!("{lossless} data.path={set}.jsonl"));
        for name in folder.names(set) {
            assert_eq!(
                preview(&folder, &format!("{lossless} data.path={set}/{name}")),
                clean,
                "{set}/{name}"
            );
        }
        folder.write("packed.parquet.gz", gzip(&folder.bytes(&format!("{set}/polars.parquet"))));
        assert_eq!(preview(&folder, &format!("{lossless} data.path=packed.parquet.gz")), clean);
    }
}

#[test]
fn tables_as_spreadsheets_write_them() {
    let folder = Folder::with_language_models();
    let rows = [
        json!({ "prompt": "The; wheel", "completion": " turns,\non" }),
        json!({ "text": "river" }),
    ];
    let clean = of_rows(&folder, &rows, "");
    for table in [
        "prompt,completion,text\nThe; wheel,\" turns,\non\",\n,,river",
        "sep=;\r\n PROMPT ;Completion;Text;;\r\n\"The; wheel\";\" turns,\r\non\";;;\r\n;;;;\r\n\r\n;;river;;\r\n",
        "id,prompt,completion,text\n1,The; wheel,\" turns,\non\",\r\n2,,,\n3,,,river\r\n",
        "Our data,,\n,,\nprompt,completion,text\nThe; wheel,\" turns,\non\",\n\u{feff}prompt,completion,text\n,,river\n",
    ] {
        folder.write("own.csv", table);
        assert_eq!(preview(&folder, "data.path=own.csv"), clean, "{table}");
    }
    for (table, words) in [
        (
            &b"prompt,completion\na,b\n\n\"c\nd\",e,f\n"[..],
            "own.csv, line 4: it has 3 cells, but the header has 2",
        ),
        (b"prompt,completion\na,\"b\nc,d\n", "own.csv, line 2: a quote is never closed"),
        (b"prompt,completion\na,caf\xe9", "own.csv, line 2: it is not UTF-8"),
        (b"text,text\na,b", "it has `text` twice"),
    ] {
        folder.write("own.csv", table);
        assert_refused(&folder.run("preview job.toml data.path=own.csv"), 2, &[words]);
    }
}

#[test]
fn every_form_of_a_conversation() {
    let folder = Folder::with_language_models();
    let said =
        [("system", "Be a pilot."), ("user", "How deep?\n\nThe river"), ("assistant", "Up.")];
    let clean = of_rows(&folder, &[json!({ "messages": turns(&said) })], "");
    let with = |keys: [&str; 2], roles: [&str; 3]| {
        Json::from_iter(
            said.iter().zip(roles).map(|(turn, role)| json!({ keys[0]: role, keys[1]: turn.1 })),
        )
    };
    let instruction = json!({ "system": "Be a pilot.", "Instruction": "How deep?", "input": "The river", "output": "Up.", "text": "…" });
    for (row, settings) in [
        (json!({ "conversations": with(["from", "value"], ["system", "human", "gpt"]) }), ""),
        (json!({ "system": "Be a pilot.", "conversations": turns(&said[1..]) }), ""),
        (json!({ "messages": turns(&said).to_string() }), ""),
        (json!({ "prompt": turns(&said[..2]), "completion": "Up." }), ""),
        (json!({ "messages": with(["role", "content"], ["system", "human", "gpt"]) }), ""),
        (json!({ "messages": with(["Role", "Content"], said.map(|turn| turn.0)) }), ""),
        (
            json!({ "messages": { "role": said.map(|turn| turn.0), "content": said.map(|turn| turn.1) } }),
            "",
        ),
        (instruction, ""),
        (
            json!({ "talk": with(["who", "says"], ["system", "user", "assistant"]), "text": "…" }),
            r#"data.columns={messages="talk",role="who"} data.columns.content=says"#,
        ),
        (
            json!({ "system": "Be a pilot.", "q": "How deep?", "context": "The river", "a": "Up.", "messages": [] }),
            r#"data.columns={instruction="Q",input="context",output="a"}"#,
        ),
    ] {
        assert_eq!(of_rows(&folder, std::slice::from_ref(&row), settings), clean, "{row}");
    }
}

#[test]
fn what_is_scored_can_be_chosen() {
    let folder = Folder::with_language_models();
    let said = [
        ("user", "How deep?"),
        ("assistant", "Up."),
        ("user", "And now?"),
        ("assistant", "The river."),
    ];
    let chat = [json!({ "messages": turns(&said) })];
    let last = of_rows(
        &folder,
        &[json!({ "prompt": turns(&said[..3]), "completion": turns(&said[3..]) })],
        "",
    );
    assert!(
        of_rows(&folder, &chat, "data.score=last-reply") == last
            && of_rows(&folder, &chat, "") != last
    );
    assert_eq!(of_rows(&folder, &chat, "data.score=all").matches("false").count(), 1);
}

#[test]
fn a_row_that_fits_no_form_is_named_with_the_setting_that_would_fit_it() {
    let folder = Folder::with_language_models();
    folder.copy(&target::root().join("tests/data/tables"), ".");
    folder.write("own.json", r#"[{"text": "a"}, {"id": 4, "answer": "b", "question": "a"}]"#);
    let words = [
        "own.json, row 2",
        "`id`, `answer`, `question`",
        r#"{ prompt = "question", completion = "answer" }"#,
    ];
    assert_refused(&folder.run("preview job.toml data.path=own.json"), 2, &words);
    for (settings, words) in [
        (
            "data.path=pairs/polars.parquet data.columns.text=body",
            "row 1: it has no `body`, which `data.columns` names",
        ),
        ("data.columns.question=prompt", "`question` is none of our names"),
    ] {
        assert_refused(&folder.run(&format!("preview job.toml {settings}")), 2, &[words]);
    }
}

#[test]
fn folders_patterns_and_lists_of_shards() {
    let folder = Folder::with_language_models();
    let rows = ["The wheel", "The boat", "The river"].map(|text| json!({ "text": text }));
    let clean = of_rows(&folder, &rows, "");
    folder.write(
        "set[1]/data/train-00.jsonl.gz",
        [gzip(b"{\"text\": "), gzip(b"\"The wheel\"}")].concat(),
    );
    folder.write("set[1]/data/train-01.json", json!([rows[1]]).to_string());
    folder.write("set[1]/data/train-02.csv", "text\nThe river");
    for other in
        ["data/test-00.csv", "README.md", "dataset_info.json", "data/._train-00.csv", "notes.txt"]
    {
        folder.write(&format!("set[1]/{other}"), "text\nA pilot reads the water");
    }
    for path in
        ["set[1]", "set[1]/*/train-*", r#"["set[1]/data/*-00.j*","set[1]/data/train-0[12]*"]"#]
    {
        assert_eq!(preview(&folder, &format!("data.path={path}")), clean, "{path}");
    }
    let held_out = folder.succeed("eval job.toml --json data.eval_path=set[1]").stdout;
    assert_eq!(
        held_out,
        folder.succeed("eval job.toml --json data.eval_path=set[1]/data/test-00.csv").stdout
    );
    folder.write("empty/README.md", "");
    for (settings, words) in [
        ("data.path=empty", "it has no .parquet"),
        ("data.path=set[1]/*.parquet", "no file matches it"),
        ("data.path=[]", "the list is empty"),
        (r#"data.path=["rows.jsonl","language/text.txt"]"#, "running text and rows"),
        ("data.path=set[1] output.log=set[1]/data/train-01.json", "the job uses that file"),
    ] {
        assert_refused(&folder.run(&format!("train job.toml {settings}")), 2, &[words]);
    }
}

#[test]
fn a_folder_gives_every_file_of_its_split_and_none_of_another() {
    let folder = Folder::with_language_models();
    let clean =
        of_rows(&folder, &["The wheel", "The boat"].map(|text| json!({ "text": text })), "");
    folder.write(
        "set/train_test_split/license.jsonl",
        "{\"text\": \"The wheel\", \"score\": NaN}\n{\"text\": NaN, \"id\": 2}",
    );
    folder.write("set/train_test_split/state.jsonl", r#"{"text": "The boat"}"#);
    assert_refused(
        &folder.run("train job.toml data.path=set data.eval_path=set"),
        2,
        &["both trained on and held out"],
    );
    folder.write("set/train_test_split/test.jsonl", r#"{"text": "The river"}"#);
    assert_eq!(preview(&folder, "data.path=set"), clean);
    assert_eq!(
        column(&folder.train("job.toml data.path=set data.eval_path=set"), "eval", "samples"),
        [1.0; 2]
    );
}

#[test]
fn files_that_are_cut_short_or_unpack_too_far_are_refused() {
    let folder = Folder::with_language_models();
    folder.copy(&target::root().join("tests/data/tables"), ".");
    let (packed, table) =
        (gzip(&folder.bytes("pairs.jsonl")), folder.bytes("pairs/polars.parquet"));
    for (name, bytes, words) in [
        ("cut.jsonl.gz", packed[..packed.len() - 9].into(), "not a whole gzip file"),
        ("cut.parquet", table[..table.len() - 9].into(), "not a whole Parquet file"),
        ("cut.json", br#"[{"text": "a"}, {"text": "b"}"#.into(), "cut.json, row 3: EOF"),
        ("bomb.jsonl.gz", gzip(&vec![b'\n'; 1 << 20]).repeat(4000), "unpacks to more than 512 MiB"),
        ("bomb.parquet", folder.bytes("bomb.parquet"), "unpacks to more than 512 MiB"),
        (
            "long.csv.gz",
            [gzip(b"text\n"), gzip(&vec![b'a'; 1 << 20]).repeat(70)].concat(),
            "longer than a row may be",
        ),
    ] {
        folder.write(name, bytes);
        assert_refused(
            &folder.run(&format!("preview job.toml data.path={name}")),
            2,
            &[name, words],
        );
    }
}
