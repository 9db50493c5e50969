//! A conversation's text under a model's chat templates, and the parts of it that the assistant says.
//!
//! It imports nothing else of `language`.

mod jinja;
pub mod message;
pub mod template;

use crate::BoxError;
use message::{
    ASSISTANT, OLD_CALL, REASONING, end_of_thought, field, is_reply, is_wanted, role, with,
    with_calls,
};
use minijinja::Value;
use std::collections::BTreeMap;
use std::ops::Range;
use template::{Rendering, Template, Turn, Variables};

/// Text to look for in a rendering. No template changes digits, and no end of these is also their start.
const MARK: &str = "70861395248153962";
/// What other formats call the assistant.
const REPLY_ROLES: [&str; 6] = [ASSISTANT, "gpt", "model", "bot", "chatbot", "ai"];

/// A tokenizer's templates, and the special tokens that they may name.
pub struct Templates {
    /// A fault in one matters only to those who need it.
    by_name: BTreeMap<String, Result<Template, String>>,
    sources: BTreeMap<String, String>,
    specials: Variables,
    /// For messages.
    place: String,
}

/// One template, with the variables of one conversation.
pub struct Chat<'a> {
    template: &'a Template,
    variables: Variables,
}

pub struct Conversation {
    pub text: String,
    /// The bytes to learn, in order.
    pub replies: Vec<Range<usize>>,
    /// Keys that the template leaves out by design.
    pub unused: Vec<&'static str>,
}

/// What a template puts around a reply.
struct Frame {
    /// What the model is given before it answers.
    invitation: String,
    /// As much of that as an earlier reply has too.
    header: String,
    /// What closes a conversation's last reply, after its turn.
    closing: String,
}

impl Templates {
    pub fn new(sources: BTreeMap<String, String>, specials: Variables, place: &str) -> Self {
        let by_name = sources.iter().map(|(name, source)| (name.clone(), Template::new(source)));
        Self { by_name: by_name.collect(), sources, specials, place: place.into() }
    }

    /// Each one's name and text.
    pub fn sources(&self) -> impl Iterator<Item = (&str, &str)> {
        self.sources.iter().map(|(name, source)| (name.as_str(), source.as_str()))
    }

    /// What the usual one writes for a short exchange, with a system message if it takes one.
    pub fn sample(&self) -> String {
        let turns = ["system", "user", ASSISTANT].map(|role| message::new(role, "?"));
        let written = |first: usize| {
            Some(self.chat(Variables::new()).ok()?.render(&turns[first..]).ok()?.text)
        };
        written(0).or_else(|| written(1)).unwrap_or_default()
    }

    /// `options` are more variables, such as `tools`.
    pub fn chat(&self, options: Variables) -> Result<Chat<'_>, String> {
        let mut variables = self.specials.clone();
        variables.extend(["tools", "documents"].map(|name| (name.into(), ().into())));
        variables.extend(options);
        let for_tools = self.by_name.get("tool_use").filter(|_| !variables["tools"].is_none());
        let template = for_tools.or(self.by_name.get("default"));
        let template = template.ok_or_else(|| {
            format!(
                "{} has no chat template; a job can name one in `data.chat_template`",
                self.place
            )
        })?;
        Ok(Chat { template: template.as_ref()?, variables })
    }
}

fn untraceable(index: usize) -> BoxError {
    let advice = "put `{% generation %}` tags around its replies";
    format!("the chat template does not show where message {} starts and ends; {advice}", index + 1)
        .into()
}

fn shared_len(one: &str, other: &str) -> usize {
    one.floor_char_boundary(
        one.bytes().zip(other.bytes()).take_while(|(one, other)| one == other).count(),
    )
}

impl Chat<'_> {
    fn render(&self, messages: &[Value]) -> Result<Rendering, BoxError> {
        self.template.render(messages, &self.variables, false)
    }

    /// The text that asks for a reply to these.
    pub fn invite(&self, messages: &[Value]) -> Result<String, BoxError> {
        Ok(self.template.render(messages, &self.variables, true)?.text)
    }

    /// What follows the words of a last reply.
    pub fn ending(&self) -> Option<String> {
        let text =
            self.render(&[message::new("user", "?"), message::new(ASSISTANT, MARK)]).ok()?.text;
        Some(text.rsplit_once(MARK)?.1.into())
    }

    pub fn read(&self, messages: &[Value]) -> Result<Conversation, BoxError> {
        let (messages, mut rendering) = self.render_calls(messages)?;
        let unused = self.check_nothing_is_lost(&messages, &rendering.text)?;
        let replies = match std::mem::take(&mut rendering.generated) {
            marked if marked.is_empty() => self.find_replies(&messages, &mut rendering)?,
            marked if messages.iter().all(is_wanted) => marked,
            mut marked => {
                let turns = self.reply_turns(&messages, &mut rendering)?;
                marked.retain(|span| {
                    let begun = turns.partition_point(|turn| turn.bytes.start <= span.start);
                    turns[..begun].last().is_none_or(|turn| is_wanted(&turn.message))
                });
                marked
            }
        };
        Ok(Conversation { text: rendering.text, replies, unused })
    }

    /// OpenAI's files hold a call's arguments as JSON in a string. A template that does not write such a
    /// string as it is would quote it again or leave it out, and so gets the arguments themselves.
    fn render_calls(&self, messages: &[Value]) -> Result<(Vec<Value>, Rendering), BoxError> {
        let mut longest = String::new();
        let mut parse = |text: &str| {
            let arguments =
                serde_json::from_str(text).ok().filter(|_| text.trim_start().starts_with('{'))?;
            if text.len() > longest.len() {
                longest = text.into();
            }
            Some(arguments)
        };
        let parsed = Vec::from_iter(
            messages.iter().map(|message| with_calls(message, "arguments", &mut parse)),
        );
        let quoted = serde_json::to_string(&longest)?;
        match self.render(messages) {
            Ok(own) if own.text.contains(&longest) && !own.text.contains(&quoted) => {
                Ok((messages.into(), own))
            }
            as_given if longest.is_empty() => Ok((messages.into(), as_given?)),
            _ => self.render(&parsed).map(|done| (parsed, done)),
        }
    }

    /// Marks all that the messages say, to see whether the template writes it. Returns what it may skip.
    fn check_nothing_is_lost(
        &self,
        messages: &[Value],
        text: &str,
    ) -> Result<Vec<&'static str>, BoxError> {
        let (mut parts, mut unused) = (Vec::new(), Vec::new());
        let mut marked = Vec::with_capacity(messages.len());
        for (index, message) in messages.iter().enumerate() {
            let mut mark = |key, text: &str| {
                parts.push((index, key));
                Value::from(format!("{text}{MARK}{:08}", parts.len() - 1))
            };
            let mut own = with_calls(message, "name", |name| Some(mark("tool_calls", name)));
            if let Some(call) = field(message, OLD_CALL) {
                own = with(&own, OLD_CALL, with(&call, "name", mark(OLD_CALL, "")));
            }
            for keys in [&["content"], &REASONING[..]] {
                let said = field(message, keys[0]).map(|value| value.to_string());
                let Some(mut said) = said.filter(|text| !text.trim().is_empty()) else { continue };
                if let Some(at) =
                    end_of_thought(&said).filter(|_| is_reply(message) && keys == ["content"])
                {
                    said = format!("{}{}", mark(REASONING[0], &said[..at]), &said[at..]);
                }
                let said = mark(keys[0], &said);
                own = keys.iter().fold(own, |copy, key| with(&copy, key, said.clone()));
            }
            marked.push(own);
        }
        // A template may insist on a function's very name.
        let Ok(mut rendering) = self.render(&marked) else { return Ok(unused) };
        let number =
            |(at, _)| Some((rendering.text.get(at + MARK.len()..)?.get(..8)?.parse().ok()?, at));
        let found = BTreeMap::<usize, usize>::from_iter(
            rendering.text.match_indices(MARK).filter_map(number),
        );
        let is_result = |index: usize| role(&messages[index]) == "tool";
        let replies = match rendering.generated.is_empty() && (0..messages.len()).any(is_result) {
            true => self.find_replies(&marked, &mut rendering)?,
            false => Vec::new(),
        };
        for (part, &(index, key)) in parts.iter().enumerate() {
            if let Some(at) = found.get(&part) {
                let reply = replies.get(replies.partition_point(|reply| reply.end <= *at));
                if is_result(index) && reply.is_some_and(|reply| reply.contains(at)) {
                    return Err(untraceable(index));
                }
                continue;
            }
            // Thinking models are shown only the reasoning of the latest exchange.
            if key != REASONING[0] || index + 1 == messages.len() {
                let (number, role) = (index + 1, role(&messages[index]));
                return Err(format!(
                    "the chat template leaves out the `{key}` of message {number}, whose role is `{role}`; \
                     remove it, or take a model whose template has a place for it"
                )
                .into());
            }
            unused.push(key);
        }
        if !self.variables["tools"].is_none() {
            let mut variables = self.variables.clone();
            variables.insert("tools".into(), ().into());
            let without = self.template.render(messages, &variables, false);
            unused.extend(without.is_ok_and(|other| other.text == text).then_some("tools"));
        }
        unused.dedup();
        Ok(unused)
    }

    /// Each wanted reply, from the end of its header to the end of its turn.
    fn find_replies(
        &self,
        messages: &[Value],
        rendering: &mut Rendering,
    ) -> Result<Vec<Range<usize>>, BoxError> {
        let is_misnamed =
            |role: &String| role != ASSISTANT && REPLY_ROLES.contains(&&*role.to_lowercase());
        if let Some(role) = messages.iter().map(role).find(is_misnamed) {
            return Err(format!("a reply's role must be `{ASSISTANT}`, not `{role}`").into());
        }
        let Some(first) = messages.iter().position(is_reply) else { return Ok(Vec::new()) };
        let turns = self.reply_turns(messages, rendering)?;
        let Frame { invitation, header, closing } = self.frame(&messages[..first])?;
        let reply = |Turn { bytes, .. }: Turn| {
            let (turn, rest) = rendering.text[bytes.start..].split_at(bytes.len());
            let start = match turn.find(&header).filter(|_| !header.trim().is_empty()) {
                _ if turn.starts_with(&invitation) => invitation.len(),
                Some(at) => at + header.len(),
                None => shared_len(turn, &header),
            };
            bytes.start + start
                ..bytes.end + if rest.starts_with(&closing) { closing.len() } else { 0 }
        };
        Ok(turns.into_iter().filter(|turn| is_wanted(&turn.message)).map(reply).collect())
    }

    fn reply_turns(
        &self,
        messages: &[Value],
        rendering: &mut Rendering,
    ) -> Result<Vec<Turn>, BoxError> {
        let mut turns = std::mem::take(&mut rendering.turns);
        turns.retain(|turn| is_reply(&turn.message));
        // A template may join neighbouring replies, but then it must not lose track of their weights.
        let runs = messages.chunk_by(|one, other| is_reply(one) == is_reply(other));
        let unwanted = messages.iter().filter(|message| is_reply(message) && !is_wanted(message));
        if turns.len() >= runs.filter(|run| is_reply(&run[0])).count()
            && turns.iter().filter(|turn| !is_wanted(&turn.message)).count() >= unwanted.count()
        {
            return Ok(turns);
        }
        // With no loop to show them, a turn is what its message adds to the text.
        let turn = |(index, message): (usize, &Value)| {
            let end = |count| match self.render(&messages[..count]) {
                _ if count == 0 => Some(0),
                so_far => Some(
                    so_far.ok().filter(|start| rendering.text.starts_with(&start.text))?.text.len(),
                ),
            };
            let bytes = end(index).zip(end(index + 1)).filter(|(start, end)| start <= end);
            Ok(Turn {
                message: message.clone(),
                bytes: bytes.map(|(start, end)| start..end).ok_or_else(|| untraceable(index))?,
            })
        };
        messages.iter().enumerate().filter(|(_, message)| is_reply(message)).map(turn).collect()
    }

    /// Found by answering a conversation's opening, on which the frame may depend.
    fn frame(&self, opening: &[Value]) -> Result<Frame, BoxError> {
        let (question, mut messages) = (message::new("user", "?"), opening.to_vec());
        if messages.last().is_none_or(|last| role(last) == "system") {
            messages.push(question.clone());
        }
        let (asked, inviting) = (self.render(&messages).ok(), self.invite(&messages)?);
        let mut answer = |next| -> Result<_, BoxError> {
            messages.push(next);
            let mut rendering = self.render(&messages)?;
            let turn = self.reply_turns(&messages, &mut rendering)?.swap_remove(0);
            Ok((rendering.text, turn.bytes))
        };
        let (last, turn) = answer(message::new(ASSISTANT, MARK))?;
        let (earlier, earlier_turn) = answer(question).unwrap_or((last.clone(), turn.clone()));
        let lead = |turn: &str| turn.split_once(MARK).unwrap_or_default().0.to_owned();
        let invitation = match inviting.strip_prefix(&last[..turn.start]) {
            Some(own) if asked.is_none_or(|asked| asked.text != inviting) => own.into(),
            // A space alone is no header: the model writes it with its first word.
            _ => Some(lead(&last[turn.clone()]))
                .filter(|text| !text.trim().is_empty())
                .unwrap_or_default(),
        };
        let header =
            invitation[..shared_len(&invitation, &lead(&earlier[earlier_turn]))].to_owned();
        // Some templates end with a header whether or not one is asked for.
        let closing = Some(&last[turn.end..]).filter(|text| text.trim() != header.trim());
        Ok(Frame { closing: closing.unwrap_or_default().into(), invitation, header })
    }
}
