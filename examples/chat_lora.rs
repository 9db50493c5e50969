//! Fine-tunes a model from the Hugging Face Hub on chats, with LoRA, and saves the adapter.
//!
//!     cargo run --release --example chat_lora -- HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl adapter

use std::ops::ControlFlow;
use sternwheel::language::{LanguageModel, Lora};
use sternwheel::{BoxError, Optimizer, Strategy};

fn main() -> Result<(), BoxError> {
    let [_, name, chats, folder] = &Vec::from_iter(std::env::args())[..] else {
        return Err("give a model, a JSONL file of chats, and a folder for the adapter".into());
    };
    let model = LanguageModel::pretrained(name).lora(Lora::new(8).alpha(16.0)).open()?;
    let chats = model.dataset(chats)?;
    model.check_save(folder)?;

    let mut trainer = model.trainer(&Optimizer::adamw(2e-4), &Strategy::new().stages(2))?;
    trainer.train(chats.batches(8).shuffled(0).epochs(2), |step| {
        println!("step {}: loss {}", step.number, step.loss);
        ControlFlow::Continue(())
    })?;
    Ok(model.save(&mut trainer, folder)?)
}
