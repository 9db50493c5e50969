//! Tiny pretrained models, against what `transformers` and `peft` find in `float64`.

use crate::support::*;
use serde_json::Value as Json;
use sternwheel::Weights;

const KINDS: [&str; 2] = ["gpt2", "llama"];

fn expected(folder: &Folder, model: &str) -> Json {
    serde_json::from_str::<Json>(&folder.read("language/expected.json")).unwrap()[model].clone()
}

fn evaluate(folder: &Folder, settings: &str) -> Json {
    let line = format!("eval job.toml --json data.eval_path=language/lines.jsonl {settings}");
    serde_json::from_str(&folder.succeed(&line).stdout).unwrap()
}

#[track_caller]
fn assert_near(found: &Json, expected: &Json, tolerance: f64) {
    assert!(
        (found.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < tolerance,
        "{found}, not {expected}"
    );
}

#[test]
fn a_step_on_ragged_masked_lines_has_the_gradients_of_transformers() {
    let folder = Folder::with_language_models();
    for kind in KINDS {
        let (job, expected) =
            (format!("job.toml model.pretrained=language/{kind}"), expected(&folder, kind));
        folder.succeed(&format!("train {job} train.steps=0 output.weights=before"));
        let (before, gradients) = (
            folder.weights("before"),
            folder.weights(&format!("language/{kind}-gradients.safetensors")),
        );
        for (layout, tolerance) in [
            ("parallel.microbatches=1", 3e-6),
            ("parallel.stages=4", 3e-6),
            (
                "parallel.stages=2 parallel.replicas=2 parallel.microbatches=2 parallel.recompute=block",
                3e-6,
            ),
            ("parallel.stages=2 train.precision=bf16", 5e-2),
            ("train.precision=fp16-mixed optimizer.loss_scale=1024", 6e-3),
        ] {
            let log = folder.train(&format!("{job} {layout} output.weights=after"));
            assert_near(&log[0]["loss"], &expected["jsonl_loss"], tolerance);
            assert_eq!(log[0]["tokens"], expected["jsonl_tokens"]);
            let after = folder.weights("after");
            assert_eq!(after.iter().count(), gradients.iter().count());
            for (name, gradient) in gradients.iter() {
                let [before, after] = [&before, &after].map(|model| model.get(name).unwrap());
                assert_eq!(after.shape(), gradient.shape(), "{name}");
                for ((before, after), expected) in
                    before.to_f32().iter().zip(after.to_f32()).zip(gradient.to_f32())
                {
                    let found = before - after;
                    assert!(
                        (found - expected).abs() < tolerance as f32,
                        "{layout}, {name}: {found}, not {expected}"
                    );
                }
            }
        }
    }
}

#[test]
fn perplexities_and_greedy_texts_are_those_of_transformers_and_peft() {
    let folder = Folder::with_language_models();
    for model in ["gpt2", "llama", "gpt2-adapter", "llama-adapter"] {
        let (pretrained, expected) = (
            format!("model.pretrained=language/{model} model.dropout=0.5"),
            expected(&folder, model),
        );
        assert_near(&evaluate(&folder, &pretrained)["loss"], &expected["jsonl_loss"], 3e-6);
        let text = evaluate(
            &folder,
            &format!("{pretrained} data.eval_path=language/text.txt data.seq_len=8"),
        );
        assert_near(
            &text["perplexity"],
            &expected["text_loss"].as_f64().unwrap().exp().into(),
            2e-3,
        );
        let generated = folder
            .succeed(&format!("generate language/{model} --prompt The~wheel --max-tokens 10"));
        assert_eq!(generated.stdout, format!("{}\n", expected["greedy"].as_str().unwrap()));
    }
}

#[test]
fn a_temperature_draws_by_the_seed_and_a_chat_prints_only_the_reply() {
    let folder = Folder::with_language_models();
    let generate = |options: &str| {
        folder
            .succeed(&format!(
                "generate language/llama --prompt The~wheel --max-tokens 9 {options}"
            ))
            .stdout
    };
    assert_eq!(generate("--temperature 1 --seed 3"), generate("--temperature 1 --seed 3"));
    assert_ne!(generate("--temperature 1 --seed 3"), generate("--temperature 1 --seed 4"));
    assert_eq!(generate("--temperature 1e-6"), generate(""));

    assert!(!generate("--chat").contains("The wheel"));
    assert_eq!(folder.run("generate language/llama --prompt a --temperature -1").status, 2);
    let long = format!("generate language/gpt2 --prompt {}", "水".repeat(300));
    assert_refused(&folder.run(&long), 2, &["--prompt", "sees at most 200"]);
}

#[test]
fn with_dropout_on_no_cut_schedule_or_recomputing_changes_a_bit() {
    let folder = Folder::with_language_models();
    for (kind, half_block) in
        [("gpt2", "transformer.h.0.ln_2"), ("llama", "model.layers.0.post_attention_layernorm")]
    {
        let job = format!(
            "job.toml model.pretrained=language/{kind} optimizer.kind=adamw optimizer.lr=0.01 optimizer.clip_norm=0.5 \
             data.batch_size=3 data.shuffle=true train.steps=4 output.weights=out"
        );
        let run = |layout: &str| {
            (
                column(&folder.train(&format!("{job} model.dropout=0.2 {layout}")), "step", "loss"),
                folder.weights("out"),
            )
        };
        let (one, cut) = (run(""), format!("parallel.cut=[\"{half_block}\"]"));
        for layout in [
            "parallel.recompute=block parallel.threads=2",
            "parallel.stages=4 parallel.schedule=gpipe",
            "parallel.stages=7 parallel.recompute=block",
            &cut,
        ] {
            assert!(one == run(layout), "{kind}: {layout}");
        }
        assert!(one.0 != run("model.dropout=0").0);
    }
}

#[test]
fn the_cut_counts_the_heads_cost_and_the_lookup_stays_sparse() {
    let folder = Folder::with_language_models();
    let config = r#"{"model_type": "gpt2", "n_layer": 6}"#;
    folder.write("language/gpt2/config.json", config);
    let listing: Json =
        serde_json::from_str(&folder.succeed("inspect job.toml --json parallel.stages=2").stdout)
            .unwrap();
    let stages = |kind: &str| {
        Vec::from_iter(
            listing["ops"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|op| op["type"] == kind)
                .map(|op| op["stage"].as_u64().unwrap()),
        )
    };
    // The head has nearly as many weights as the six layers.
    assert_eq!(stages("causal_attention"), [0; 6]);
    assert_eq!(
        [stages("linear_cross_entropy"), stages("embedding_sparse_grad")],
        [vec![1], vec![0, 0]]
    );
}

#[test]
fn lora_trains_only_its_factors_and_both_exports_are_the_trained_model() {
    let folder = Folder::with_language_models();
    for (kind, targets, precision, tolerance) in [
        ("gpt2", "[\"c_proj\",\"c_fc\"]", "f32", 3e-6),
        ("llama", "[\"q_proj\",\"up_proj\"]", "bf16", 5e-2),
    ] {
        let base = format!("model.pretrained=language/{kind}");
        folder.succeed(&format!("train job.toml {base} train.steps=0 output.weights=before"));
        let job = format!(
            "job.toml {base} model.lora_rank=3 model.lora_alpha=7 model.lora_targets={targets} parallel.stages=2 train.precision={precision} \
             train.steps=4 optimizer.kind=adamw optimizer.lr=0.03 data.eval_path=language/lines.jsonl output.weights=after output.model_dir={kind}-merged output.adapter_dir={kind}-adapter"
        );
        // After the evaluation before step 1.
        let log = folder.train(&job).split_off(1);
        assert_near(&log[0]["loss"], &expected(&folder, kind)["jsonl_loss"], tolerance);
        assert!(log[4]["loss"].as_f64() < log[0]["loss"].as_f64().map(|first| first - 0.1));
        let base = folder.weights("after").into_iter().filter(|(name, _)| !name.contains("lora_"));
        assert!(Weights::from_iter(base) == folder.weights("before"));
        for saved in ["merged", "adapter"] {
            assert_near(
                &evaluate(&folder, &format!("model.pretrained={kind}-{saved}"))["loss"],
                &log[4]["loss"],
                tolerance,
            );
        }
        let listing: Json =
            serde_json::from_str(&folder.succeed(&format!("inspect {job} --json")).stdout).unwrap();
        let of_weights = listing["ops"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|op| op["role"] == "update" || op["role"] == "weight_gradient");
        let names: Vec<_> = of_weights.map(|op| op["outputs"][0].as_str().unwrap()).collect();
        assert!(!names.is_empty() && names.iter().all(|name| name.contains(".lora_")), "{names:?}");
    }
    // Its names and shapes are those that peft itself saves.
    folder.succeed("train job.toml model.lora_rank=2 output.adapter_dir=usual");
    let shapes = |at: &str| {
        Vec::from_iter(
            folder
                .weights(&format!("{at}/adapter_model.safetensors"))
                .into_iter()
                .map(|(name, tensor)| (name, tensor.shape().to_vec())),
        )
    };
    assert_eq!(shapes("usual"), shapes("language/gpt2-adapter"));
}

#[test]
fn a_new_model_learns_its_text_and_recites_it() {
    let folder = Folder::with_language_models();
    folder.write("rhyme.txt", "row, row, 水 your boat. ".repeat(40));
    for kind in KINDS {
        let log = folder.train(&format!(
            "gpt-small model.kind={kind} model.layers=1 model.heads=2 model.width=32 data.seq_len=16 data.path=rhyme.txt data.eval_path=rhyme.txt \
             data.batch_size=8 parallel.microbatches=2 optimizer.lr=0.005 optimizer.clip_norm=1 train.steps=100 train.eval_every=50 output.model_dir={kind}"
        ));
        let perplexities = column(&log, "eval", "perplexity");
        assert!((column(&log, "step", "loss")[0] - 256f64.ln()).abs() < 0.2);
        assert!(perplexities.len() == 2 && perplexities[1] < 1.2, "{perplexities:?}");
        let recited =
            folder.succeed(&format!("generate {kind} --prompt row,~row --max-tokens 25")).stdout;
        assert_eq!(recited, "row, row, 水 your boat. row, row\n");
    }
}

#[test]
fn samples_with_nothing_to_score_take_up_no_step() {
    let folder = Folder::with_language_models();
    let (scored, cut) = (
        r#"{"prompt": "The", "completion": " wheel"}"#,
        r#"{"prompt": "The river goes down, and the wheel turns on", "completion": "."}"#,
    );
    let job = "job.toml data.path=own.jsonl data.seq_len=8 data.batch_size=2 parallel.stages=2 parallel.replicas=2 optimizer.kind=adamw optimizer.lr=0.1 optimizer.clip_norm=1 output.weights=out";
    folder.write("own.jsonl", [scored, cut].join("\n"));
    folder.train(job);
    let after_one = folder.weights("out");
    folder.write("own.jsonl", [scored, cut, cut, r#"{"text": ""}"#].join("\n"));
    let finished = folder.succeed(&format!("train {job} output.log=log.jsonl"));
    for words in
        ["2 of 4 samples are cut at `seq_len` = 8", "3 of 4 samples have no token to score"]
    {
        assert!(
            finished.stderr.contains(words) && !finished.stderr.contains("NaN"),
            "{}",
            finished.stderr
        );
    }
    assert_eq!(column(&folder.log(), "step", "samples"), [1.0]);
    assert!(folder.weights("out") == after_one);
}

#[test]
fn the_manuals_job_trains_on_the_manuals_lines() {
    let (folder, manual) =
        (Folder::with_language_models(), include_str!("../../docs/language-models.md"));
    folder.write("my-data/chats.jsonl", fenced(manual, "json").repeat(20));
    folder.write("job.toml", folder.succeed("init chat").stdout);
    let job = "job.toml model.pretrained=language/llama data.path=my-data/ checkpoint.dir=saves";
    let log = folder.train(&format!("{job} output.adapter_dir=adapter output.model_dir=tuned"));
    let held_out = column(&log, "eval", "loss");
    assert!(held_out.len() == 2 && held_out[1] < held_out[0]);
    folder.succeed("generate adapter --chat --prompt What?");
    folder.succeed("export saves so-far");
    assert!(
        folder.weights("so-far/model.safetensors") == folder.weights("tuned/model.safetensors")
    );
}

#[test]
fn a_model_with_heads_that_a_gpu_fuses_trains_in_16_bits_as_in_32() {
    let folder = Folder::with_language_models();
    let job = "gpt-small model.layers=1 model.heads=1 model.width=64 model.dropout=0.1 data.seq_len=70 data.path=language/text.txt \
               optimizer.kind=sgd optimizer.lr=0.3 train.steps=3";
    let [wide, narrow, again] = ["f32", "bf16", "bf16 parallel.stages=3 parallel.recompute=block"]
        .map(|precision| {
            column(&folder.train(&format!("{job} train.precision={precision}")), "step", "loss")
        });
    assert!(
        wide[2] < wide[0] - 0.3
            && wide.iter().zip(&narrow).all(|(wide, narrow)| (wide - narrow).abs() < 0.02),
        "{wide:?} {narrow:?}"
    );
    assert_eq!(narrow, again);
}

#[test]
fn adam_is_gentle_with_a_pretrained_model_unless_told_otherwise() {
    let folder = Folder::with_language_models();
    folder.write("job.toml", folder.read("job.toml").replace("lr = 1.0", ""));
    let new = folder.read("job.toml").replace(
        "pretrained = \"language/gpt2\"",
        "kind = 'gpt2'\nlayers = 1\nheads = 1\nwidth = 4",
    );
    folder.write("new.toml", new);
    for (job, rate) in [
        ("job.toml optimizer.kind=adam", 2e-5),
        ("job.toml optimizer.kind=adamw model.lora_rank=2", 2e-4),
        ("job.toml", 1e-3),
        ("new.toml optimizer.kind=adam data.tokenizer=language/gpt2/tokenizer.json", 1e-3),
    ] {
        assert_eq!(column(&folder.train(job), "step", "lr"), [rate], "{job}");
    }
}

#[test]
fn the_pad_tokens_lookups_give_its_row_no_gradient_and_change_nothing_else() {
    let folder = Folder::with_language_models();
    let (job, table) =
        ("train job.toml model.pretrained=language/llama", "model.embed_tokens.weight");
    let trained = |settings: &str| {
        folder.succeed(&format!("{job} {settings} output.weights=out"));
        folder.weights("out")
    };
    let (before, mut expected) = (trained("train.steps=0"), trained(""));
    // The end token is an input in the middle of the chat.
    let mut rows = expected.get(table).unwrap().clone();
    let first = &before.get(table).unwrap().as_slice::<f32>()[24..36];
    assert_ne!(&rows.as_slice::<f32>()[24..36], first);
    rows.as_mut_slice()[24..36].copy_from_slice(first);
    expected.insert(table, rows);
    folder.change_json("language/llama/config.json", serde_json::json!({"pad_token_id": 2}));
    assert!(trained("") == expected && trained("parallel.stages=5") == expected);
    folder.succeed(&format!("{job} train.precision=bf16"));
    folder.succeed("generate language/llama --prompt The --max-tokens 2");
}
