//! Text, JSONL and model folders as people really save them, and as they should not.

use crate::support::*;
use serde_json::{Value as Json, json};
use std::time::{Duration, SystemTime};

fn losses(folder: &Folder, settings: &str) -> Vec<f64> {
    column(&folder.train(&format!("job.toml data.batch_size=2 {settings}")), "step", "loss")
}

#[test]
fn untidy_files_train_as_clean_ones_do() {
    let folder = Folder::with_language_models();
    let (clean, lines) = (losses(&folder, ""), folder.read("language/lines.jsonl"));
    let with_keys = |line: &str| {
        format!(r#"{{"id": 1e999, "note": "\ud83d", "source": {{"text": [null]}}, {}"#, &line[1..])
    };
    let escaped = |line: &str| line.replace('水', "\\u6c34");
    for untidy in [
        format!("\u{feff}{}", lines.replace('\n', "\r\n").trim_end()),
        format!("\n{}", lines.replace('\n', " \n\t\n\u{feff}")),
        lines.replace('\n', "\r"),
        Vec::from_iter(lines.lines().map(with_keys).map(|line| escaped(&line))).join("\n"),
    ] {
        folder.write("untidy.JSONL", untidy);
        assert_eq!(losses(&folder, "data.path=untidy.JSONL"), clean);
    }
    folder.write(
        "job.toml",
        format!("\u{feff}{}", folder.read("job.toml").replace('\n', "\r\n").trim_end()),
    );
    assert_eq!(losses(&folder, ""), clean);

    let (job, text) = ("data.path=own.txt data.seq_len=8", folder.read("language/text.txt"));
    let old_mac = text.replace("\r\n", "\n").replace('\n', "\r");
    let [plain, marked, unix, old_mac] =
        [text.clone(), format!("\u{feff}{text}"), text.replace('\r', ""), old_mac].map(|text| {
            folder.write("own.txt", text);
            losses(&folder, job)
        });
    assert!(plain == marked && plain == unix && plain == old_mac);
}

#[test]
fn a_bad_line_is_named_before_step_1() {
    let folder = Folder::with_language_models();
    let cases: [(&[u8], &str); 9] = [
        (br#"{"text": "cut"#, "not one JSON object"),
        (br#"{"text": "a"} {"text": "b"}"#, "not one JSON object"),
        (b"[", "it must be an object"),
        (br#"{"prompt": "a"}"#, "`prompt` and `completion`"),
        (br#"{"prompt": "a", "completion": true}"#, "`completion` must be a string"),
        (b"{\"text\": \"caf\xe9\"}", "not UTF-8"),
        (br#"{"messages": []}"#, "at least one message"),
        (br#"{"messages": [{"who": "human", "says": "a"}]}"#, "message 1 must have"),
        (br#"{"messages": [{"role": "bot", "content": "a"}]}"#, "no such role"),
    ];
    for (line, words) in cases {
        folder.write("bad.jsonl", [b"{\"text\": \"The wheel\"}\r\n\n", line, b"\n{"].concat());
        let finished = folder.run("train job.toml data.eval_path=bad.jsonl output.log=log.jsonl");
        assert_refused(&finished, 2, &["bad.jsonl, line 3", words]);
        assert!(!folder.path("log.jsonl").exists());
    }
    folder.write("bad.txt", [&b"The wheel\n".repeat(9000)[..], b"\xff and on"].concat());
    folder.write("empty.jsonl", "\n");
    for (settings, words) in [
        ("data.path=bad.txt", "bad.txt, line 9001: it is not UTF-8"),
        ("data.path=language/text.txt", "one sample of `seq_len` = 200 needs 201"),
        ("data.path=empty.jsonl", "it has no samples"),
        ("data.path=language/gpt2", "config.json, "),
        ("data.seq_len=1", "no sample has a token to score"),
        ("data.tokenizer=bytes", "the tokenizer has 256 tokens, but the model only 131"),
    ] {
        assert_refused(&folder.run(&format!("train job.toml {settings}")), 2, &[words]);
    }
}

#[test]
fn a_file_is_tokenized_once_and_again_when_it_or_the_cache_changes() {
    let folder = Folder::with_language_models();
    let write = |text: &str| {
        folder.write("own.txt", text.repeat(9));
        let file = std::fs::File::options().write(true).open(folder.path("own.txt")).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(1 << 30)).unwrap();
    };
    let evaluate = |settings: &str| {
        let line = format!(
            "eval job.toml parallel.device=cpu data.eval_path=own.txt data.seq_len=8 {settings}"
        );
        let finished = folder.run_with(&[("STERNWHEEL_CACHE", "own")], &line);
        assert_eq!(finished.status, 0, "{}", finished.stderr);
        (finished.stderr.contains("Tokenizing"), finished.stdout)
    };
    write("The wheel turns. ");
    let (is_new, first) = evaluate("");
    assert!(is_new && evaluate("") == (false, first.clone()));
    let cached = folder.path("own/tokens").read_dir().unwrap().next().unwrap().unwrap().path();
    std::fs::write(&cached, &std::fs::read(&cached).unwrap()[4..]).unwrap();
    assert!(evaluate("") == (true, first.clone()));
    let mut damaged = std::fs::read(&cached).unwrap();
    damaged[8] ^= 1;
    std::fs::write(&cached, damaged).unwrap();
    assert!(evaluate("") == (true, first.clone()));
    // The same length and the same date.
    write("The river turns. ");
    assert!(evaluate("").1 != first && evaluate("model.pretrained=language/llama").0);
}

#[test]
fn what_a_config_asks_for_is_done_or_refused_by_name() {
    let folder = Folder::with_language_models();
    let with = |kind: &str, changes: Json| {
        let mut config: Json =
            serde_json::from_str(&folder.read(&format!("language/{kind}/config.json"))).unwrap();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        folder.copy(&folder.path(&format!("language/{kind}")), kind);
        folder.write(&format!("{kind}/config.json"), config.to_string());
        folder.run(&format!(
            "eval job.toml --json data.eval_path=language/lines.jsonl model.pretrained={kind}"
        ))
    };
    for (kind, changes, words) in [
        ("gpt2", json!({"model_type": "mixtral"}), "\"mixtral\" is not implemented"),
        ("gpt2", json!({"architectures": ["GPT2ForSequenceClassification"]}), "`architectures`"),
        (
            "gpt2",
            json!({"scale_attn_by_inverse_layer_idx": true}),
            "`scale_attn_by_inverse_layer_idx`: true",
        ),
        ("gpt2", json!({"activation_function": "swish"}), "`activation_function`: \"swish\""),
        ("gpt2", json!({"n_layer": 1}), "the model has no parameter `transformer.h.1."),
        ("gpt2", json!({"n_layer": 3}), "`transformer.h.2.ln_1.weight` is missing"),
        ("gpt2", json!({"n_layer": 1e12 as u64}), "`n_layer`: the limit is 1000"),
        ("gpt2", json!({"n_inner": 5}), "has shape [12, 48], but the model needs [12, 5]"),
        (
            "llama",
            json!({"rope_scaling": {"type": "dynamic"}}),
            "`type`: \"dynamic\" is not implemented",
        ),
        ("llama", json!({"quantization_config": {"bits": 4}}), "`quantization_config`"),
        (
            "llama",
            json!({"tie_word_embeddings": true}),
            "`lm_head.weight` is not `model.embed_tokens.weight`",
        ),
        ("llama", json!({"num_key_value_heads": 3}), "must divide the 4 heads"),
    ] {
        assert_refused(&with(kind, changes), 2, &[words]);
    }
    // Before version 5, transformers wrote the same rope this way.
    let scaling = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64});
    let older = with(
        "llama",
        json!({"rope_parameters": null, "rope_scaling": scaling, "rope_theta": 500, "notes": "ignored"}),
    );
    let usual = with("llama", json!({})).stdout;
    assert!(older.status == 0 && older.stdout == usual);
    let mut rope = folder.json("language/llama/config.json")["rope_parameters"].take();
    rope["original_max_position_embeddings"] = 8.into();
    for same in [
        json!({"rope_scaling": {}, "hidden_act": "swish"}),
        json!({"rope_parameters": rope, "original_max_position_embeddings": 64}),
    ] {
        assert_eq!(with("llama", same).stdout, usual);
    }
    let common =
        json!({"n_head": 2, "num_attention_heads": 3, "n_layer": 9, "num_hidden_layers": 2});
    assert_eq!(with("gpt2", common).stdout, with("gpt2", json!({})).stdout);
}

#[test]
fn a_checkpoint_without_prefixes_and_with_old_buffers_is_the_same_model() {
    let folder = Folder::with_language_models();
    let (clean, weights) = (losses(&folder, ""), folder.weights("language/gpt2/model.safetensors"));
    let bare = weights
        .iter()
        .map(|(name, tensor)| (name.trim_start_matches("transformer."), tensor.clone()));
    let extra = [
        ("h.0.attn.bias", zeros(&[1, 1, 4, 4])),
        ("lm_head.weight", weights.get("transformer.wte.weight").unwrap().clone()),
    ];
    folder.write_tensors("language/gpt2/model.safetensors", bare.chain(extra));
    assert_eq!(losses(&folder, ""), clean);
}

#[test]
fn a_job_that_cannot_be_honoured_is_refused() {
    let folder = Folder::with_language_models();
    folder.write("used/adapter_config.json", "{}");
    folder.write("own/config.json", "{}");
    std::fs::remove_file(folder.path("language/llama/model-00002-of-00002.safetensors")).unwrap();
    for (line, words) in [
        ("gpt-small", "`data.path`: it is missing"),
        ("gpt-small model.width=100", "a multiple of the 6 heads"),
        ("mnist output.model_dir=out", "for language models"),
        ("mnist data.seq_len=8", "`data.seq_len`: it has no effect"),
        ("mnist parallel.recompute=block", "the model has no blocks"),
        ("job.toml data.format=idx", "reads `text`, `jsonl`"),
        ("job.toml model.layers=2", "`model.layers`: it has no effect with `pretrained`"),
        ("job.toml model.kind=llama", "of another kind"),
        ("job.toml data.seq_len=201", "sees at most 200 tokens"),
        ("job.toml model.pretrained=./nowhere", "there is no folder"),
        ("job.toml model.pretrained=language/llama", "has no model-00002-of-00002.safetensors"),
        ("job.toml model.lora_alpha=2", "it needs `model.lora_rank`"),
        (
            "job.toml model.lora_rank=2 model.lora_targets=[\"attn\"]",
            "ends in `attn`; there are c_attn",
        ),
        ("job.toml output.model_dir=language/gpt2", "the job uses that file"),
        ("job.toml output.log=language/gpt2/config.json", "the job uses that file"),
        ("job.toml output.model_dir=used", "holds another model's adapter_config.json"),
        ("job.toml output.model_dir=own", "holds another model's config.json"),
        ("job.toml output.model_dir=language/llama", "holds another model's config.json"),
        ("job.toml model.lora_rank=5000", "the limit is 4096"),
        ("job.toml output.model_dir=job.toml", "cannot write"),
        (
            "job.toml model.lora_rank=2 output.model_dir=both output.adapter_dir=both",
            "the job uses that file",
        ),
    ] {
        assert_refused(&folder.run(&format!("train {line}")), 2, &[words]);
    }
}

#[test]
fn a_base_that_moves_during_the_run_is_still_the_one_that_is_saved() {
    let folder = Folder::with_language_models();
    let job = "job.toml model.lora_rank=2 train.precision=bf16 train.steps=6 output.model_dir=merged output.adapter_dir=adapter";
    let saved = || {
        ["merged/model.safetensors", "adapter/adapter_model.safetensors"]
            .map(|name| folder.weights(name))
    };
    folder.train(job);
    let undisturbed = saved();
    // Opening a pipe holds the job up, after its checks and before step 1.
    assert!(
        std::process::Command::new("mkfifo").arg(folder.path("pipe")).status().unwrap().success()
    );
    std::thread::scope(|scope| {
        let run = scope.spawn(|| {
            folder.succeed(&format!("train {job} output.log=pipe output.weights=new/weights"))
        });
        while !folder.path("new").exists() && !run.is_finished() {
            std::thread::sleep(Duration::from_millis(5));
        }
        std::fs::rename(folder.path("language/gpt2"), folder.path("moved")).unwrap();
        assert!(!run.is_finished() && folder.read("pipe").lines().count() == 6);
    });
    assert!(saved() == undisturbed);
}

#[test]
fn samples_are_never_trained_on_as_text_for_the_name_of_their_file() {
    let folder = Folder::with_language_models();
    let (clean, lines) = (losses(&folder, ""), folder.read("language/lines.jsonl"));
    folder.write("lines.jsonl.txt", format!("\u{feff}\n{lines}"));
    assert_eq!(losses(&folder, "data.path=lines.jsonl.txt"), clean);
    let piped = r#"cat language/lines.jsonl | "$1" train job.toml --set data.batch_size=2 \
        --set data.path=/dev/stdin --set output.log=log.jsonl"#;
    assert_eq!(folder.shell(piped).finish().status, 0);
    assert_eq!(column(&folder.log(), "step", "loss"), clean);

    for (name, opening) in [
        ("pairs.CSV", "a,b\n"),
        ("pairs.txt", "\"Prompt\";\"Completion\"\r\n"),
        ("pairs", "id\ttext\n"),
        ("piped.txt", "prompt|completion\n"),
        ("posts.txt", ",author,body\n"),
        ("labelled.txt", "id, text, label name\n"),
        ("chats.txt", "[[{\"role\""),
        ("array.txt", "[\n  {\n    \"text\""),
        ("book.xlsx", ""),
    ] {
        folder.write(name, format!("{opening}{}", "The wheel turns. ".repeat(3)));
        let job = format!("train job.toml data.path={name} data.seq_len=8");
        assert_refused(
            &folder.run(&job),
            2,
            &[name, if name.ends_with("CSV") { "line 2" } else { "data.format" }],
        );
        folder.succeed(&format!("{job} data.format=text"));
    }
    folder.write("wide.txt", Vec::from_iter(lines.encode_utf16().flat_map(u16::to_le_bytes)));
    assert_refused(&folder.run("train job.toml data.path=wide.txt"), 2, &["not UTF-8"]);
    for opening in [
        "Text, and more of it\n",
        "Slow, wide, brown\n",
        "Input, output, and the wheel\n",
        "[[River]]",
        "A stray \0",
        "{{The river}}",
        "[1] The river",
    ] {
        folder.write("prose.txt", format!("{opening}{}", "The wheel turns. ".repeat(3)));
        folder.succeed("train job.toml data.path=prose.txt data.seq_len=8");
    }
}

#[test]
fn the_ranks_of_a_machine_tokenize_a_file_once() {
    let folder = Folder::with_language_models();
    folder.write("long.txt", "The wheel turns. ".repeat(20_000));
    // Each is a job of its own, so that each says what it does.
    let line = "preview job.toml data.path=long.txt data.seq_len=8";
    let jobs = [(); 4].map(|()| folder.start(&[("STERNWHEEL_CACHE", "own")], line));
    let said = jobs.map(|job| job.finish().stderr).concat();
    assert_eq!(said.matches("Tokenizing").count(), 1, "{said}");
}

#[test]
fn a_tilde_is_the_home_folder_and_no_other_shorthand_makes_a_folder() {
    let folder = Folder::with_language_models();
    let home = folder.path("language");
    let job = "train job.toml model.pretrained=$TILDE/llama output.model_dir=$TILDE/tuned";
    assert_eq!(folder.run_with(&[("HOME", home.to_str().unwrap())], job).status, 0);
    assert!(folder.path("language/tuned/config.json").exists());
    for path in ["$TILDEpilot/tuned", "$HOME/tuned"] {
        assert_refused(
            &folder.run(&format!("train job.toml output.model_dir={path}")),
            2,
            &["is not expanded"],
        );
    }
}
