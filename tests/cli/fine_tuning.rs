//! Held-out shares, the best model, adapters that go on, new tokens, and saving in shards.

use crate::support::*;
use serde_json::{Value as Json, json};
use sternwheel::DType;

const LLAMA: &str = "job.toml model.pretrained=language/llama";
const LORA: &str =
    "model.lora_rank=4 model.lora_targets=all-linear optimizer.kind=adamw optimizer.lr=0.02";

fn held_out_loss(folder: &Folder, settings: &str) -> f64 {
    let line = format!("eval {LLAMA} --json data.eval_path=language/lines.jsonl {settings}");
    serde_json::from_str::<Json>(&folder.succeed(&line).stdout).unwrap()["loss"].as_f64().unwrap()
}

fn write_chats(folder: &Folder, count: usize) {
    let chat = |number| {
        json!({ "instruction": "The boat ".repeat(number), "output": "The wheel turns." })
            .to_string()
    };
    folder.write("chats.jsonl", Vec::from_iter((1..=count).map(chat)).join("\n"));
}

#[test]
fn the_chat_preset_holds_out_a_share_and_says_what_has_changed() {
    let folder = Folder::with_language_models();
    write_chats(&folder, 40);
    let job = "chat model.pretrained=language/llama data.path=chats.jsonl optimizer.lr=0.01";
    let said = folder.succeed(&format!("train {job} output.log=log.jsonl")).stdout;
    let log = folder.log();
    assert!(said.contains("so it has changed by -") && said.contains("Adapter saved"), "{said}");
    assert_eq!(
        [column(&log, "eval", "step"), column(&log, "eval", "samples")],
        [[0.0, 40.0], [2.0; 2]]
    );
    assert_eq!(column(&log, "step", "samples").iter().sum::<f64>(), 8.0 * 38.0);
    let other = folder
        .train(&format!("{job} train.steps=1 train.seed=5 parallel.stages=2 parallel.replicas=2"));
    assert!((column(&other, "eval", "loss")[0] - column(&log, "eval", "loss")[0]).abs() < 1e-6);
    write_chats(&folder, 1);
    assert_refused(
        &folder.run(&format!("train {job}")),
        2,
        &["`data.eval_share`", "only one sample"],
    );
    folder.succeed(&format!("train {job} data.eval_path=chats.jsonl"));
}

#[test]
fn the_best_model_is_kept_and_a_job_stops_when_it_gains_no_more() {
    let folder = Folder::with_language_models();
    folder.write("own.jsonl", r#"{"text": "The boat goes up the river"}"#);
    for (lora, saves) in [("optimizer.lr=0.3", "whole"), (LORA, "adapted")] {
        let job = format!(
            "{LLAMA} {lora} data.path=own.jsonl data.eval_path=language/lines.jsonl train.eval_every=1 \
             checkpoint.keep_best=true train.patience=4 train.steps=90"
        );
        let log = folder.train(&format!("{job} output.model_dir=best"));
        let losses = column(&log, "eval", "loss")[1..].to_vec();
        let (at, lowest) =
            losses.iter().enumerate().min_by(|one, other| one.1.total_cmp(other.1)).unwrap();
        assert!(losses.len() == at + 5 && losses.len() < 90, "{losses:?}");
        assert!((held_out_loss(&folder, "model.pretrained=best") - lowest).abs() < 1e-5);

        // A job that is broken off twice, and run once more after its end, gives the same.
        let job = format!("{job} checkpoint.dir={saves} checkpoint.keep=1 output.model_dir=again");
        for steps in [at + 1, at + 3, 90, 90] {
            folder.succeed(&format!("train {job} train.steps={steps}"));
            assert!(
                folder.weights("again/model.safetensors")
                    == folder.weights("best/model.safetensors")
            );
        }
        assert_eq!(
            folder.names(saves)[..2],
            [at + 1, at + 5].map(|step| format!("step-{step:08}"))
        );
    }
    assert_refused(&folder.run("train job.toml train.patience=2"), 2, &["no held-out data"]);
}

#[test]
fn the_best_is_still_found_when_a_job_is_resumed_with_other_settings() {
    let folder = Folder::with_language_models();
    folder.write("own.jsonl", r#"{"text": "The boat goes up the river"}"#);
    let job = format!("train {LLAMA} data.path=own.jsonl checkpoint.keep=1 output.model_dir=best");
    // The last step of the shorter job is off the interval, and the longer one learns nothing more.
    let kept = format!(
        "{job} data.eval_path=own.jsonl checkpoint.dir=longer checkpoint.keep_best=true train.eval_every=2"
    );
    assert!(folder.succeed(&format!("{kept} train.steps=3")).stdout.contains("after step 3"));
    assert!(
        folder
            .succeed(&format!("{kept} train.steps=6 optimizer.lr=0"))
            .stdout
            .contains("after step 3")
    );

    let pruned = format!(
        "{job} data.eval_path=language/lines.jsonl optimizer.lr=0.3 checkpoint.dir=pruned train.eval_every=1 train.patience=4 train.steps=90"
    );
    folder.succeed(&pruned);
    assert!(
        folder
            .succeed(&format!("{pruned} checkpoint.keep_best=true"))
            .stderr
            .contains("it was not kept")
    );
}

#[test]
fn a_checkpoint_holds_the_adapter_alone_and_gives_either_result() {
    let folder = Folder::with_language_models();
    let job = format!("{LLAMA} {LORA} model.lora_dropout=0.2 train.steps=4");
    folder.succeed(&format!("train {job} output.adapter_dir=adapter output.model_dir=merged"));
    folder.succeed(&format!("train {job} checkpoint.dir=saves train.steps=2 parallel.stages=2"));
    folder.succeed(&format!("train {job} checkpoint.dir=saves"));
    let checkpoint = sternwheel::Checkpoint::open(folder.path("saves")).unwrap();
    assert!(
        checkpoint.omits_frozen()
            && checkpoint.parameters().all(|(name, _)| name.contains(".lora_"))
    );
    assert_eq!(
        held_out_loss(&folder, &format!("{LORA} checkpoint.dir=saves")),
        held_out_loss(&folder, &format!("{LORA} model.weights=adapter"))
    );
    assert_eq!(folder.json("adapter/adapter_config.json")["lora_dropout"], 0.2);
    folder.succeed(&format!("train {job} model.lora_dropout=0 output.adapter_dir=undropped"));
    assert!(
        folder.weights("undropped/adapter_model.safetensors")
            != folder.weights("adapter/adapter_model.safetensors")
    );

    std::fs::rename(folder.path("language/llama"), folder.path("moved")).unwrap();
    assert_refused(&folder.run("export saves lost"), 2, &["`--base`"]);
    assert_refused(
        &folder.run("export saves lost --base language/gpt2"),
        2,
        &["trained on other weights"],
    );
    for (flags, same) in [("--adapter", "adapter"), ("--base moved", "merged")] {
        folder.succeed(&format!("export saves own-{same} {flags}"));
        assert_eq!(folder.names(&format!("own-{same}")), folder.names(same));
        for name in folder.names(same) {
            assert!(
                folder.bytes(&format!("own-{same}/{name}"))
                    == folder.bytes(&format!("{same}/{name}")),
                "{name}"
            );
        }
    }
}

#[test]
fn an_adapter_goes_on_from_where_it_was() {
    let folder = Folder::with_language_models();
    let job = format!("{LLAMA} optimizer.lr=0.3 train.steps=2");
    let first =
        format!("train {job} model.lora_rank=3 model.lora_alpha=5 model.lora_targets=up_proj");
    folder.succeed(&format!("{first} output.adapter_dir=first"));
    folder
        .succeed(&format!("{first} output.adapter_dir=unbroken train.steps=4 data.shuffle=false"));
    for start in ["model.pretrained=first", "model.weights=first model.lora_rank=3"] {
        folder.succeed(&format!("train {job} {start} output.adapter_dir=second"));
        assert_eq!(
            folder.read("second/adapter_config.json"),
            folder.read("first/adapter_config.json")
        );
        let [found, expected] = ["second", "unbroken"]
            .map(|name| held_out_loss(&folder, &format!("model.pretrained={name}")));
        assert!((found - expected).abs() < 1e-5, "{found}, not {expected}");
    }
    let other = format!("train {job} model.pretrained=first model.lora_rank=2");
    assert_refused(
        &folder.run(&format!("{other} output.adapter_dir=third")),
        2,
        &["`model.lora_rank`", "it must be 3"],
    );
    assert!(folder.succeed(&other).stdout.contains("Model saved"));
}

#[test]
fn a_base_model_learns_a_template_and_its_new_tokens() {
    let folder = Folder::with_language_models();
    write_chats(&folder, 4);
    let turns = "{% for m in messages %}<|go|>{{ m.role }} {{ m.content }}<|stop|>{% endfor %}";
    folder.write(
        "own.jinja",
        format!("{turns}{{% if add_generation_prompt %}}<|go|>assistant {{% endif %}}"),
    );
    // The tokenizer then fills the table.
    let mut tokenizer = folder.json("language/llama/tokenizer.json");
    (126..131).for_each(|id| tokenizer["model"]["vocab"][format!("unused{id}")] = id.into());
    folder.write("language/llama/tokenizer.json", tokenizer.to_string());
    let job = format!(
        "train {LLAMA} data.path=chats.jsonl train.steps=40 optimizer.kind=adamw optimizer.lr=0.03"
    );
    folder.succeed(&format!("{job} data.chat_template=own.jinja output.model_dir=whole"));
    folder.succeed(&format!(
        "{job} {LORA} data.chat_template=whole checkpoint.dir=saves output.adapter_dir=adapter"
    ));
    folder.succeed("export saves merged");
    folder.succeed(&format!(
        "{job} model.pretrained=adapter train.steps=1 optimizer.lr=0.001 output.adapter_dir=further"
    ));
    for saved in ["whole", "adapter", "merged", "further"] {
        let reply = folder.succeed(&format!("generate {saved} --chat --prompt The~boat~")).stdout;
        assert_eq!(reply.trim(), "The wheel turns.", "{saved}");
    }
    assert_eq!(folder.json("merged/config.json")["vocab_size"], 133);
    assert_eq!(folder.json("merged/generation_config.json")["eos_token_id"], json!([2, 132]));
    assert_refused(
        &folder.run(&format!("{job} data.chat_template=none.jinja")),
        2,
        &["`data.chat_template`", "none.jinja"],
    );
}

#[test]
fn a_model_is_saved_in_sixteen_bits_and_in_shards_from_several_ranks() {
    let folder = Folder::with_language_models();
    folder.succeed(&format!("train {LLAMA} output.model_dir=tuned"));
    let whole = folder.weights("tuned/model.safetensors");
    let job =
        format!("train {LLAMA} output.model_dir=tuned output.dtype=bf16 output.shard_gb=4e-6");
    folder.succeed(&format!("launch --procs 2 -- $SELF {job} parallel.stages=2"));
    let index = folder.json("tuned/model.safetensors.index.json");
    for (name, tensor) in whole.iter() {
        let shard =
            folder.weights(&format!("tuned/{}", index["weight_map"][name].as_str().unwrap()));
        assert!(shard.get(name) == Some(&tensor.cast(DType::BF16)), "{name}");
    }
    assert_eq!(folder.json("tuned/config.json")["dtype"], "bfloat16");
    assert!(
        !folder.path("tuned/model.safetensors").exists()
            && folder.path("tuned/old-1/model.safetensors").exists()
    );
    assert!(
        (held_out_loss(&folder, "model.pretrained=tuned")
            - held_out_loss(&folder, "model.pretrained=tuned/old-1"))
        .abs()
            < 2e-2
    );

    folder.succeed(&format!("train {LLAMA} output.model_dir=tuned output.dtype=fp16"));
    assert!(folder.names("tuned").iter().all(|name| !name.starts_with("model-")));
    assert_eq!(folder.json("tuned/old-2/model.safetensors.index.json"), index);
}

#[test]
fn a_system_message_and_top_p_reach_the_model() {
    let folder = Folder::with_language_models();
    let reply = |flags: &str| {
        folder
            .succeed(&format!("generate language/llama --prompt The~boat --max-tokens 12 {flags}"))
            .stdout
    };
    assert!(reply("--system Be~a~pilot") != reply("--chat"));
    assert!(reply("--top-p 1e-9") == reply("") && reply("--top-p 0.9") != reply(""));
}

#[test]
fn frozen_weights_in_four_bits_have_the_values_of_bitsandbytes() {
    let folder = Folder::with_language_models();
    let rounded = std::fs::read(target::root().join("tests/data/llama-nf4.safetensors")).unwrap();
    folder.write("rounded.safetensors", rounded);
    let job = format!("{LLAMA} {LORA} train.steps=4");
    let losses =
        |settings: &str| column(&folder.train(&format!("{job} {settings}")), "step", "loss");
    let expected = losses("model.weights=rounded.safetensors");
    assert_ne!(losses(""), expected);
    assert_eq!(
        losses("model.quantize=nf4 checkpoint.dir=saves train.steps=2 parallel.stages=3"),
        expected[..2]
    );
    assert_eq!(
        losses(
            "model.quantize=nf4 checkpoint.dir=saves output.model_dir=merged output.adapter_dir=adapter"
        ),
        expected
    );
    assert!((losses("model.quantize=nf4 train.precision=bf16")[0] - expected[0]).abs() < 5e-2);
    // What is saved goes on the original weights.
    let [merged, adapted] = ["merged", "adapter"]
        .map(|name| held_out_loss(&folder, &format!("model.pretrained={name}")));
    assert_eq!(merged, adapted);
    assert_ne!(
        held_out_loss(&folder, &format!("{LORA} model.quantize=nf4 checkpoint.dir=saves")),
        merged
    );
    for (key, saved) in [("model_dir", "merged"), ("adapter_dir", "adapter")] {
        assert_eq!(
            held_out_loss(&folder, &format!("{LORA} model.quantize=nf4 output.{key}={saved}")),
            merged
        );
    }
    assert_refused(
        &folder.run(&format!("train {job} checkpoint.dir=saves")),
        2,
        &["`model.quantize` nf4"],
    );
    for settings in [String::new(), format!("{LORA} model.weights=rounded.safetensors")] {
        assert_refused(
            &folder.run(&format!("train {LLAMA} {settings} model.quantize=nf4")),
            2,
            &["`model.quantize`"],
        );
    }
}

#[test]
fn frozen_weights_are_held_in_their_files_type_and_change_no_bit() {
    let folder = Folder::with_language_models();
    for model in ["llama", "gpt2"] {
        let job = format!("job.toml model.pretrained=language/{model}");
        folder.succeed(&format!("train {job} train.steps=0 output.weights={model}"));
        let [narrow, wide] = [String::new(), format!("model.weights={model}")].map(|start| {
            column(&folder.train(&format!("{job} {LORA} train.steps=3 {start}")), "step", "loss")
        });
        assert_eq!(narrow, wide, "{model}");
    }
    let listing = folder.succeed(&format!("inspect {LLAMA} {LORA}")).stdout;
    assert!(listing.contains("q_proj.weight: bf16") && !listing.contains("cast"), "{listing}");
    let listing =
        folder.succeed(&format!("inspect {LLAMA} {LORA} train.precision=fp16-mixed")).stdout;
    assert!(
        listing.contains("q_proj.weight: f16") && !listing.contains("q_proj.weight.cast"),
        "{listing}"
    );
}
