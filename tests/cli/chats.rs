//! The tokens of JSONL lines and which of them are scored, as `preview` shows them.

use crate::support::*;
use serde_json::{Value as Json, json};
use std::fmt::Display;

/// With `TURN` for what a reply is written as.
const TURNS: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}TURN</s>{% endfor %}\
    {% if add_generation_prompt %}<assistant>{% endif %}";
const CALLS: &str = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}";
/// The tokens after the 256 bytes.
const ADDED: [&str; 3] = ["<s>", "</s>", "<|end|>"];

/// Holds `model`, a tiny Llama with a token for each byte and then those that its settings add.
fn with_model() -> Folder {
    let folder = Folder::with_language_models();
    let sizes = "model.kind=llama model.layers=1 model.heads=1 model.width=4 train.steps=0 data.path=language/text.txt data.seq_len=8";
    folder.succeed(&format!("train gpt-small {sizes} output.model_dir=bytes"));
    let settings =
        json!({"bos_token": "<s>", "eos_token": "</s>", "additional_special_tokens": ["<|end|>"]});
    folder.change_json("bytes/tokenizer_config.json", settings);
    folder.succeed(&format!(
        "train gpt-small {sizes} data.tokenizer=bytes/tokenizer.json output.model_dir=model"
    ));
    folder.change_json("model/config.json", json!({"max_position_embeddings": 9999}));
    folder
}

fn run(folder: &Folder, command: &str, lines: &[impl Display]) -> Finished {
    folder.write("own.jsonl", String::from_iter(lines.iter().map(|line| format!("{line}\n"))));
    folder.run(&format!(
        "{command} job.toml model.pretrained=model data.path=own.jsonl data.seq_len=9999"
    ))
}

/// Each sample's runs of text: one that is not scored, one that is, and so on.
fn runs(folder: &Folder, lines: &[impl Display]) -> Vec<Vec<String>> {
    let shown = run(folder, "preview --json", lines);
    assert_eq!(shown.status, 0, "{}", shown.stderr);
    let of_sample = |line| {
        let sample: Json = serde_json::from_str(line).unwrap();
        let [ids, scored] = ["ids", "scored"].map(|key| sample[key].as_array().unwrap());
        let tokens = Vec::from_iter(ids.iter().map(|id| id.as_u64().unwrap() as usize).zip(scored));
        let bytes =
            |&(id, _): &(usize, _)| if id < 256 { vec![id as u8] } else { ADDED[id - 256].into() };
        let runs = tokens.chunk_by(|one, other| one.1 == other.1);
        runs.map(|run| String::from_utf8(run.iter().flat_map(bytes).collect()).unwrap()).collect()
    };
    shown.stdout.lines().map(of_sample).collect()
}

fn set_template(folder: &Folder, turn: &str) {
    folder.write("model/chat_template.jinja", TURNS.replace("TURN", turn));
}

/// A question, and a reply with some more keys.
fn exchange(more: Json) -> Vec<Json> {
    let mut reply = json!({"role": "assistant", "content": "Yes."});
    reply.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    vec![json!({"role": "user", "content": "Deep?"}), reply]
}

fn calling(arguments: Json) -> Json {
    let call = json!({"function": {"name": "sound", "arguments": arguments}});
    json!({"messages": exchange(json!({"content": null, "tool_calls": [call]})), "tools": "[{\"name\": \"sound\"}]"})
}

/// `scripts/check_chats.py` wrote what `transformers` makes of these.
#[test]
fn conversations_have_the_text_and_the_mask_of_transformers_with_or_without_generation_tags() {
    #[derive(serde::Deserialize)]
    struct Case {
        template: String,
        /// As it is written, since the order of its keys matters.
        line: Box<serde_json::value::RawValue>,
        runs: Vec<String>,
    }
    let folder = with_model();
    folder.copy(&target::root().join("tests/data/chat"), "chat");
    for case in folder.read("chat/expected.jsonl").lines() {
        let Case { template, line, mut runs } = serde_json::from_str(case).unwrap();
        runs.pop_if(|last| last.is_empty());
        let tagged = folder.read(&format!("chat/{template}.jinja"));
        let plain =
            tagged.replace("endgeneration", "endif").replace(" generation %}", " if true %}");
        for source in [tagged, plain.replace('\n', "\r\n")] {
            folder.write("model/chat_template.jinja", source);
            assert_eq!(self::runs(&folder, &[line.get()]), [runs.clone()], "{template}");
        }
    }
}

#[test]
fn a_text_or_completion_has_one_start_and_one_end() {
    let lines = [
        json!({"prompt": "Deep?", "completion": " Yes.</s>"}),
        json!({"prompt": "Deep?", "completion": " Yes.", "text": "unused"}),
        json!({"text": "<s>Yes.</s>", "prompt": null}),
    ];
    let expected = [["Deep?", " Yes.</s>"], ["Deep?", " Yes.</s>"], ["<s>", "Yes.</s>"]];
    assert_eq!(runs(&with_model(), &lines), expected);
}

#[test]
fn a_reply_of_weight_0_is_not_learned() {
    let folder = with_model();
    let messages =
        [exchange(json!({"content": "No.", "weight": 0})), exchange(json!({"weight": 1.0}))]
            .concat();
    let tagged = "{% for m in messages %}<{{ m.role }}>{% if m.role == 'user' %}{{ m.content }}</s>{% else %}\
        {%generation%}{{ m.content }}</s>{%endgeneration%}{% endif %}{% endfor %}";
    for template in [&TURNS.replace("TURN", ""), tagged] {
        folder.write("model/chat_template.jinja", template);
        let found = runs(&folder, &[json!({"messages": messages})]);
        assert_eq!(
            found,
            [["<user>Deep?</s><assistant>No.</s><user>Deep?</s><assistant>", "Yes.</s>"]]
        );
    }
}

#[test]
fn a_turn_end_that_the_next_turn_writes_is_scored() {
    let folder = with_model();
    let template = "{% for m in messages %}{{ '</s>' if not loop.first }}<{{ m.role }}>{{ m.content }}{% endfor %}</s>\
        {% if add_generation_prompt %}<assistant>{% endif %}";
    folder.write("model/chat_template.jinja", template);
    let found = runs(
        &folder,
        &[json!({"messages": ([exchange(json!({})), exchange(json!({}))].concat())})],
    );
    assert_eq!(
        found,
        [["<user>Deep?</s><assistant>", "Yes.</s>", "<user>Deep?</s><assistant>", "Yes.</s>"]]
    );
}

#[test]
fn a_line_with_tools_takes_the_template_for_them_and_its_arguments_are_quoted_once() {
    let folder = with_model();
    set_template(&folder, "");
    folder.write("model/additional_chat_templates/tool_use.jinja", TURNS.replace("TURN", CALLS));
    let lines = [calling(json!({"river": "Ohio"})), calling("{\"river\":\"Ohio\"}".into())];
    let expected = [["<user>Deep?</s><assistant>", "sound({\"river\": \"Ohio\"})</s>"]; 2];
    assert_eq!(runs(&folder, &lines), expected);

    // A saved folder and an exported one have all of the templates.
    assert_eq!(run(&folder, "train output.model_dir=tuned checkpoint.dir=saves", &lines).status, 0);
    folder.succeed("export saves plain");
    let name = "additional_chat_templates/tool_use.jinja";
    assert!(
        ["tuned", "plain"].iter().all(|model| folder.read(&format!("{model}/{name}"))
            == folder.read(&format!("model/{name}")))
    );

    let listed = [("default", ""), ("tool_use", CALLS)]
        .map(|(name, turn)| json!({"name": name, "template": TURNS.replace("TURN", turn)}));
    folder.change_json("model/tokenizer_config.json", json!({"chat_template": listed}));
    std::fs::remove_dir_all(folder.path("model/additional_chat_templates")).unwrap();
    std::fs::remove_file(folder.path("model/chat_template.jinja")).unwrap();
    assert_eq!(runs(&folder, &lines), expected);
}

#[test]
fn what_would_be_lost_in_silence_is_refused() {
    let folder = with_model();
    set_template(&folder, "");
    let chat = |more| json!({"messages": exchange(more)});
    for (line, words) in [
        (calling(json!({})), "leaves out the `tool_calls` of message 2"),
        (chat(json!({"thinking": "Sound it."})), "leaves out the `reasoning_content` of message 2"),
        (
            chat(json!({"reasoning_content": "", "reasoning": "Sound it."})),
            "`reasoning_content` of message 2",
        ),
        (
            chat(json!({"function_call": {"name": "sound"}})),
            "leaves out the `function_call` of message 2",
        ),
        (chat(json!({"content": [{"type": "image"}]})), "must have the strings"),
        (chat(json!({"role": "bot"})), "must be `assistant`, not `bot`"),
        (chat(json!({"role": "pilot"})), "only those whose role is `assistant`"),
        (chat(json!({"weight": 0.5})), "0 or 1 as its `weight`"),
        (json!({"messages": exchange(json!({})), "tools": "sound"}), "`tools` must be a list"),
        (
            json!({"messages": exchange(json!({})), "chat_template_kwargs": {"messages": []}}),
            "may not set",
        ),
    ] {
        assert_refused(&run(&folder, "train", &[line]), 2, &["own.jsonl", words]);
    }
    let result = json!({"messages": ([exchange(json!({})), vec![json!({"role": "tool", "content": "Six."})]].concat())});
    for (inside, words) in [
        ("", "leaves out the `content` of message 3, whose role is `tool`"),
        (
            "{{ messages[2].content if messages[2] and m.role == 'assistant' }}",
            "does not show where message 3",
        ),
    ] {
        let template =
            TURNS.replace("in messages", "in messages if m.role != 'tool'").replace("TURN", inside);
        folder.write("model/chat_template.jinja", template);
        assert_refused(&run(&folder, "train", std::slice::from_ref(&result)), 2, &[words]);
    }
    folder.change_json(
        "model/tokenizer_config.json",
        json!({"extra_special_tokens": ["<|end|>", "<new>"]}),
    );
    assert_refused(
        &run(&folder, "train", &[json!({"text": "a<new>"})]),
        2,
        &["\"<new>\", whose id is 259"],
    );
}

#[test]
fn a_saved_model_stops_at_each_token_that_it_was_taught_to_end_with() {
    let folder = with_model();
    folder.write("model/chat_template.jinja", TURNS.replace("TURN</s>", "<|end|>\n"));
    folder.change_json("model/generation_config.json", json!({"eos_token_id": 10, "top_k": 5}));
    for (line, ends) in [
        (json!({"text": "Yes."}), json!([257, 10])),
        (json!({"messages": exchange(json!({}))}), json!([257, 10, 258])),
    ] {
        assert_eq!(run(&folder, "train output.model_dir=tuned", &[line]).status, 0);
        let saved = folder.json("tuned/generation_config.json");
        assert_eq!(
            (&saved["eos_token_id"], &saved["top_k"], &saved["bos_token_id"]),
            (&ends, &json!(5), &json!(256))
        );
    }
}

#[test]
fn preview_marks_what_is_scored_and_counts_what_is_left_out() {
    let folder = with_model();
    set_template(&folder, "");
    let lines = [
        json!({"messages": exchange(json!({})), "id": 1, "tools": [{"name": "sound"}]}),
        json!({"prompt": "\u{1b}[2J", "completion": "\n", "id": 2}),
        json!({"prompt": "long ".repeat(2000), "completion": "lost"}),
    ];
    let expected = r#"Sample 1: 28 tokens, 5 scored
          "<user>Deep?</s><assistant>"
  scored  "Yes.</s>"
"#;
    let counts = r#"
"own.jsonl" has 2 samples in 34 tokens, of which 7 are scored
warning: "own.jsonl": 1 of 3 samples are cut at `seq_len` = 9999
warning: "own.jsonl": 1 of 3 samples have no token to score, and are left out
warning: "own.jsonl": 2 of 3 samples have the key `id`, which is skipped
warning: "own.jsonl": 1 of 3 samples have the key `tools`, which is skipped
"#;
    assert_eq!(run(&folder, "preview --samples 1", &lines).stdout, [expected, counts].concat());
    assert!(run(&folder, "preview", &lines).stdout.contains(r#""\u{1b}[2J""#));
    assert_refused(&folder.run("preview mnist"), 2, &["a language model's tokens"]);
}

#[test]
fn reasoning_inside_a_reply_is_not_dropped_in_silence() {
    let folder = with_model();
    folder.write(
        "model/chat_template.jinja",
        TURNS.replace("}}TURN", ".split('</think>')[-1] }}").replace("content .", "content."),
    );
    let [thinking, blank] = ["<think>Sound it.</think>Yes.", "<think>\n</think>Yes."]
        .map(|text| exchange(json!({"content": text})));
    assert_refused(
        &run(&folder, "preview", &[json!({"messages": thinking})]),
        2,
        &["`reasoning_content` of message 2"],
    );
    let earlier = run(&folder, "preview", &[json!({"messages": ([thinking, blank].concat())})]);
    assert!(
        earlier.status == 0 && earlier.stdout.contains("`reasoning_content`, which is skipped"),
        "{}",
        earlier.stderr
    );
}

#[test]
fn other_usual_forms_of_a_conversation_give_the_same_text() {
    let folder = with_model();
    set_template(&folder, "");
    let parts = json!([{"type": "text", "text": "Y"}, {"type": "text", "text": "es."}]);
    let all = [exchange(json!({})), exchange(json!({"content": parts}))].concat();
    assert_eq!(
        runs(&folder, &[json!({"prompt": all[..3], "completion": all[3..]})]),
        [["<user>Deep?</s><assistant>Yes.</s><user>Deep?</s><assistant>", "Yes.</s>"]]
    );
    let result = json!({"role": "tool", "content": {"feet": 6}});
    let found = runs(&folder, &[json!({"messages": [all[0], result, all[1]]})]);
    assert_eq!(found, [["<user>Deep?</s><tool>{'feet': 6}</s><assistant>", "Yes.</s>"]]);
}
