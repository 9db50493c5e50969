//! A tiny model of each family, against what `transformers` finds.

use crate::support::*;
use serde_json::json;

/// Calls a test with each family's name, which is also its folder, and what is expected of it.
fn for_each_family(test: impl Fn(&Folder, &str, &serde_json::Value)) {
    let folder = Folder::with_language_models();
    folder.copy(&target::root().join("tests/data/families"), ".");
    for (name, expected) in folder.json("expected.json").as_object().unwrap() {
        for file in ["tokenizer.json", "tokenizer_config.json"] {
            folder.write(&format!("{name}/{file}"), folder.read(&format!("language/llama/{file}")));
        }
        test(&folder, name, expected);
    }
}

#[test]
fn three_steps_have_its_losses_and_keep_their_bits_on_three_stages() {
    for_each_family(|folder, name, expected| {
        let job = format!(
            "job.toml model.pretrained={name} data.path=lines.jsonl optimizer.lr=0.01 train.steps=3"
        );
        let losses = column(&folder.train(&job), "step", "loss");
        for (found, expected) in losses.iter().zip(expected["losses"].as_array().unwrap()) {
            assert!((found - expected.as_f64().unwrap()).abs() < 1e-5, "{name}: {losses:?}");
        }
        let staged = folder.train(&format!("{job} parallel.stages=3 parallel.recompute=block"));
        assert_eq!((losses.len(), column(&staged, "step", "loss")), (3, losses), "{name}");
    });
}

#[test]
fn its_greedy_text_is_the_same_with_a_cache() {
    for_each_family(|folder, name, expected| {
        let line =
            format!("generate {name} --prompt The~wheel --max-tokens {}", expected["new_tokens"]);
        assert_eq!(
            folder.succeed(&line).stdout.strip_suffix('\n'),
            expected["greedy"].as_str(),
            "{name}"
        );
    });
}

#[test]
fn in_sixteen_bits_with_lora_it_starts_from_its_own_loss() {
    for_each_family(|folder, name, expected| {
        let job = format!(
            "job.toml model.pretrained={name} data.path=lines.jsonl model.lora_rank=2 model.lora_targets=all-linear train.precision=bf16"
        );
        let loss = column(&folder.train(&job), "step", "loss")[0];
        assert!((loss - expected["losses"][0].as_f64().unwrap()).abs() < 5e-2, "{name}: {loss}");
    });
}

#[test]
fn a_config_is_enough_to_inspect_and_to_plan() {
    let folder = Folder::new();
    folder.write(
        "qwen/config.json",
        json!({ "model_type": "qwen3", "num_hidden_layers": 2 }).to_string(),
    );
    assert!(
        folder.succeed("inspect chat model.pretrained=qwen").stdout.contains("self_attn.q_norm")
    );
    folder.succeed("plan chat model.pretrained=qwen plan.device_tflops=100 plan.memory_gb_per_s=1000 plan.link_gb_per_s=50");
    for kind in ["mixtral", "qwen3_moe", "bert"] {
        folder.change_json("qwen/config.json", json!({ "model_type": kind }));
        assert_refused(
            &folder.run("inspect chat model.pretrained=qwen"),
            2,
            &[kind, "The Python package"],
        );
    }
}
