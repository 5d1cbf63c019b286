//! The parts of a message's content that are images, as transformers and OpenAI write them.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidepool_config::input_error;

use crate::image::{Image, MOST_IMAGES};

const PART_TYPES: [&str; 3] = ["image", "image_url", "input_image"];
const SOURCE_FIELDS: [&str; 5] = ["image", "image_url", "url", "path", "bytes"];

/// The part that says where an image goes, and no more.
pub fn image_part() -> Value {
    json!({"type": "image"})
}

/// Whether `part` of a message's content is an image.
pub fn is_image_part(part: &Value) -> bool {
    part["type"].as_str().is_some_and(|kind| PART_TYPES.contains(&kind))
}

/// What an image's `part` gives as the image, if it does not leave that to a column.
pub fn source_of_part(part: &Value) -> Option<&Value> {
    SOURCE_FIELDS.iter().map(|field| &part[field]).find(|source| !source.is_null())
}

/// The field in which `message` has its content. ShareGPT's layout calls it `value`.
pub fn content_field(message: &Value) -> &'static str {
    if message["content"].is_null() { "value" } else { "content" }
}

/// Takes the images out of `messages` that a client or a tool has sent, in order. Each must be a data URL.
///
/// A part that has no source stands for the next of `known`, such as a row's own images.
///
/// Each image's part keeps its file's name, so that conversations which differ in a picture still differ.
pub fn take_images(messages: &mut [Value], known: &[Image]) -> Result<Vec<Image>> {
    let mut known = known.iter().cloned();
    let mut images = Vec::new();
    for (message, number) in messages.iter_mut().zip(1..) {
        let field = content_field(message);
        let parts = message.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten();
        for part in parts.filter(|part| is_image_part(part)) {
            if images.len() == MOST_IMAGES {
                return Err(input_error!("there are more images than the limit of {MOST_IMAGES}; send fewer"));
            }
            let image = match source_of_part(part) {
                Some(source) => Image::from_data_url(source.as_str().or(source["url"].as_str()).unwrap_or_default()),
                None => known.next().ok_or_else(|| input_error!("it has no `image_url`; give it one, as a data URL")),
            };
            let image = image.with_context(|| format!("an image of message {number}"))?;
            *part = json!({"type": "image", "file": image.file_name()});
            images.push(image);
        }
    }
    Ok(images)
}
