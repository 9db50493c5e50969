//! No checkpoint, weights or adapter is taken for those of another job or model.

use crate::cluster::{assert_all_refused, start_ranks};
use crate::support::*;
use serde_json::json;
use sternwheel::{Checkpoint, Tensor};

const JOB: &str = "train job.toml checkpoint.dir=saves optimizer.kind=adam optimizer.lr=0.01";
const EVAL: &str = "eval job.toml --json data.eval_path=language/lines.jsonl";

/// A copy of the tiny Llama in which two tokens have traded ids.
fn write_other_tokenizer(folder: &Folder, name: &str) {
    folder.copy(&folder.path("language/llama"), name);
    let mut file = folder.json("language/llama/tokenizer.json");
    let vocabulary = &mut file["model"]["vocab"];
    (vocabulary["a"], vocabulary["e"]) = (vocabulary["e"].take(), vocabulary["a"].take());
    folder.write(&format!("{name}/tokenizer.json"), file.to_string());
}

#[test]
fn a_resume_with_other_data_tokenizer_config_or_base_is_refused_with_the_difference() {
    let (folder, job) =
        (Folder::with_language_models(), format!("{JOB} model.pretrained=language/llama"));
    folder.succeed(&format!("{job} train.steps=2 output.model_dir=tuned"));
    write_other_tokenizer(&folder, "renumbered");
    folder.write("other.jsonl", folder.read("language/lines.jsonl").replace("wheel", "river"));
    folder.copy(&folder.path("language/llama"), "retemplated");
    folder.write(
        "retemplated/chat_template.jinja",
        folder.read("language/llama/chat_template.jinja").replace(".upper()", ""),
    );
    folder.copy(&folder.path("language/llama"), "roped");
    folder.change_json("roped/config.json", json!({"original_max_position_embeddings": 16}));
    for (change, words) in [
        ("data.path=other.jsonl", &["`the training data`", "`checkpoint.new_data = true`"][..]),
        ("model.pretrained=retemplated", &["`the training data`"]),
        ("model.pretrained=renumbered checkpoint.new_data=true", &["`the tokenizer's vocabulary`"]),
        ("model.pretrained=roped", &["`the rotary frequencies`"]),
        ("model.pretrained=tuned", &["another base model"]),
        ("model.weights=tuned/model.safetensors", &["another base model"]),
    ] {
        assert_refused(&folder.run(&format!("{job} train.steps=4 {change}")), 2, words);
    }
    // The same model and data elsewhere are no change, and nor is a base that is gone.
    folder.copy(&folder.path("language"), "moved");
    folder.succeed(&format!(
        "{job} train.steps=3 model.pretrained=moved/llama data.path=moved/lines.jsonl"
    ));
    std::fs::remove_file(folder.path("moved/llama/model.safetensors.index.json")).unwrap();
    folder.succeed(&format!("{job} train.steps=4 model.pretrained=moved/llama"));
    assert_refused(
        &folder.run(&format!("{job} train.steps=5 model.pretrained=tuned")),
        2,
        &["another base model"],
    );
}

#[test]
fn new_data_goes_on_with_the_optimizers_state_and_the_step() {
    let folder = Folder::new();
    let (old, job) = (folder.weights("data.safetensors"), format!("{JOB} data.shuffle=false"));
    // It differs only in the first batch, which the resumed job does not come to.
    let mut x = old.get("x").unwrap().clone();
    x.as_mut_slice::<f32>()[0] = 9.0;
    folder.write_tensors(
        "new.safetensors",
        [("x", x), ("label", Tensor::clone(old.get("label").unwrap()))],
    );
    folder.succeed(&format!("{job} train.steps=6 checkpoint.dir=whole output.weights=unbroken"));
    folder.succeed(&format!("{job} train.steps=2"));
    let new = format!("{job} data.path=new.safetensors output.weights=out");
    assert_refused(&folder.run(&format!("{new} train.steps=4")), 2, &["checkpoint.new_data"]);
    assert_refused(
        &folder.run(&format!("{new} train.steps=2 checkpoint.new_data=true")),
        2,
        &["has finished"],
    );
    folder.succeed(&format!("{new} train.steps=4 checkpoint.new_data=true"));
    folder.succeed(&format!("{new} train.steps=6"));
    assert!(folder.bytes("out") == folder.bytes("unbroken"));
}

#[test]
fn a_finished_job_is_not_passed_off_as_one_with_other_settings() {
    let folder = Folder::new();
    folder.succeed(JOB);
    folder.succeed(&format!("{JOB} optimizer.lr=1e-2 parallel.stages=2"));
    folder.succeed(&format!(
        "{JOB} train.precision=f32 optimizer.epsilon=1e-8 optimizer.betas=[0.9,0.999]"
    ));
    for (change, words) in [
        ("optimizer.lr=0.5", "`optimizer.lr` 0.01, but here that is 0.5"),
        ("optimizer.kind=adamw", "`optimizer.kind` adam, but here that is adamw"),
        ("optimizer.clip_norm=1.0", "`optimizer.clip_norm` not set, but here that is 1"),
        ("train.precision=bf16", "`train.precision`"),
    ] {
        assert_refused(
            &folder.run(&format!("{JOB} {change}")),
            2,
            &["has finished all 7 steps", words],
        );
    }
    assert_eq!(
        column(
            &folder.train(&format!("{} optimizer.lr=0.5 train.steps=8", &JOB[6..])),
            "step",
            "lr"
        ),
        [0.5]
    );
}

#[test]
fn a_released_checkpoint_whose_samples_are_now_counted_otherwise_needs_new_data() {
    let folder = Folder::with_language_models();
    folder.copy(&target::root().join("tests/data/checkpoint-1"), ".");
    let lines = folder
        .read("language/lines.jsonl")
        .replace(r#"{"text": "水車が回る。"}"#, r#"{"text": ""}"#);
    folder.write("language/lines.jsonl", lines);
    assert_refused(
        &folder.run("train fixture.toml"),
        2,
        &["`training samples` 5, but here that is 4", "checkpoint.new_data"],
    );
    folder.succeed("train job.toml output.model_dir=other");
    let other = folder.run("train fixture.toml checkpoint.new_data=true model.pretrained=other");
    assert_refused(&other, 2, &["another base model"]);
    folder.succeed("train fixture.toml checkpoint.new_data=true train.precision=bf16");
    assert_eq!(Checkpoint::open(folder.path("saves")).unwrap().step(), 10);
}

#[test]
fn lora_resumes_in_any_precision_and_saves_its_base_unrounded() {
    let folder = Folder::with_language_models();
    folder.succeed("train job.toml train.steps=0 output.weights=base");
    for (steps, precision) in (1..).zip(["bf16", "fp16", "f32"]) {
        folder.succeed(&format!("{JOB} model.lora_rank=2 train.steps={steps} train.precision={precision} output.weights=out"));
    }
    assert!(
        folder
            .weights("base")
            .iter()
            .all(|(name, tensor)| folder.weights("out").get(name) == Some(tensor))
    );
}

#[test]
fn saved_weights_are_refused_by_a_model_that_would_read_them_wrongly() {
    let folder = Folder::new();
    folder.succeed(&format!("{JOB} output.weights=out"));
    folder.succeed("export saves plain");
    for weights in ["out", "plain/model.safetensors"] {
        let job = format!("train job.toml model.weights={weights} model.activation=relu");
        assert_refused(&folder.run(&job), 2, &[weights, "`model.activation` tanh"]);
    }

    let (folder, llama) = (Folder::with_language_models(), "model.pretrained=language/llama");
    let lora = "model.lora_rank=2 model.lora_alpha=8";
    folder.succeed(&format!(
        "train job.toml {llama} {lora} output.weights=out output.model_dir=tuned"
    ));
    write_other_tokenizer(&folder, "renumbered");
    folder.succeed(&format!("{EVAL} {llama} {lora} model.weights=out"));
    folder.succeed(&format!("{EVAL} {llama} model.weights=tuned"));
    folder.change_json("tuned/config.json", json!({"rms_norm_eps": 0.1}));
    for (settings, words) in [
        ("model.weights=out model.lora_rank=2", "model.lora_alpha"),
        (
            &format!("model.weights=out {lora} model.pretrained=renumbered"),
            "the tokenizer's vocabulary",
        ),
        ("model.weights=renumbered", "the tokenizer's vocabulary"),
        ("model.weights=tuned", "the norms' epsilon"),
        ("model.weights=tuned/model.safetensors", "the norms' epsilon"),
    ] {
        assert_refused(&folder.run(&format!("{EVAL} {llama} {settings}")), 2, &[words]);
    }
}

#[test]
fn an_adapter_goes_on_its_base_wherever_that_is_and_on_no_other() {
    let folder = Folder::with_language_models();
    folder.succeed("train job.toml model.lora_rank=2 output.adapter_dir=adapter");
    folder.succeed("train job.toml output.model_dir=other");
    let expected = folder.succeed(&format!("{EVAL} model.pretrained=adapter")).stdout;
    std::fs::rename(folder.path("language/gpt2"), folder.path("moved")).unwrap();
    assert_eq!(
        folder.succeed(&format!("{EVAL} model.pretrained=moved model.weights=adapter")).stdout,
        expected
    );
    std::fs::rename(folder.path("other"), folder.path("language/gpt2")).unwrap();
    assert_refused(
        &folder.run(&format!("{EVAL} model.pretrained=adapter")),
        2,
        &["is no adapter of", "`the base model`"],
    );
    folder.change_json("adapter/adapter_config.json", json!({"modules_to_save": ["lm_head"]}));
    assert_refused(
        &folder.run(&format!("{EVAL} model.pretrained=adapter")),
        2,
        &["`modules_to_save`"],
    );
}

#[test]
fn stages_that_would_each_load_a_part_of_another_model_are_refused() {
    let folder = Folder::with_language_models();
    folder.succeed("train job.toml model.pretrained=language/llama output.model_dir=other");
    for command in ["train job.toml", EVAL] {
        let [first, second] = ["language/llama", "other"]
            .map(|model| format!("{command} parallel.stages=2 model.pretrained={model}"));
        assert_all_refused(
            start_ranks(&folder, &[&first, &second]),
            2,
            &["the ranks differ in `the base model`"],
        );
    }
}

#[test]
fn a_change_that_could_not_apply_is_refused() {
    for (job, change) in [
        ("optimizer.kind=adagrad", "optimizer.initial_accumulator"),
        ("train.precision=fp16-mixed", "optimizer.loss_scale"),
    ] {
        let folder = Folder::new();
        folder.succeed(&format!("{JOB} {job} train.steps=2"));
        assert_refused(&folder.run(&format!("{JOB} {job} {change}=8")), 2, &[change]);
    }
    let folder = Folder::with_language_models();
    folder.write("job.toml", folder.read("job.toml").replace("dropout = 0.0", ""));
    folder.succeed(JOB);
    folder.change_json("language/gpt2/config.json", json!({"resid_pdrop": 0.5}));
    assert_refused(&folder.run(JOB), 2, &["has finished", "`the dropout`"]);
}
