//! Finds a row's images, and gives each its place in the conversation.
//!
//! An image is in a column, as TRL and verl store it, or in a part of a message. Afterwards each has a part that says
//! only where it goes, and the example lists the files in the same order.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tidepool_config::{Data, input_error};
use tidepool_image::{Image, MOST_IMAGES, Size, image_part, is_image_part, source_of_part};
use tidepool_quote::quote;
use tidepool_tokenizer::Prompt;

use crate::formats::tagged_bytes;
use crate::row::Row;

const USUAL_COLUMNS: [&str; 2] = ["images", "image"];
const EXTENSIONS: [&str; 10] = ["avif", "bmp", "gif", "heic", "jpeg", "jpg", "png", "tif", "tiff", "webp"];
/// Marks where an image goes in the text of verl's and LLaVA's rows.
const TEXT_MARK: &str = "<image>";

/// An image of a row. A file is not read whole until the row is used.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum RowImage {
    File(PathBuf, Size),
    Loaded(Image),
}

impl RowImage {
    pub fn size(&self) -> Size {
        match self {
            Self::File(_, size) => *size,
            Self::Loaded(image) => image.size(),
        }
    }

    /// A name that no other image has.
    pub fn name(&self) -> String {
        match self {
            Self::File(path, _) => path.canonicalize().unwrap_or_else(|_| path.clone()).display().to_string(),
            Self::Loaded(image) => image.file_name(),
        }
    }

    pub fn load(&self) -> Result<Image> {
        match self {
            Self::File(path, _) => Image::open(path),
            Self::Loaded(image) => Ok(image.clone()),
        }
    }

    /// The image that a row gives as `source`. A relative path may start from the `folder` of the row's file.
    fn read(source: &Value, folder: Option<&Path>) -> Result<Self> {
        if let Some(bytes) = tagged_bytes(source) {
            return Image::from_bytes(bytes).map(Self::Loaded);
        }
        match source {
            // Bytes that happen to be UTF-8 have become text by now.
            Value::Object(_) if let Some(text) = source["bytes"].as_str() => {
                Image::from_bytes(text.into()).map(Self::Loaded)
            }
            Value::Object(_) if let Some(inner) = inner_source(source) => Self::read(inner, folder),
            Value::String(url) if url.starts_with("data:") || (url.contains("://") && !url.starts_with("file://")) => {
                Image::from_data_url(url).map(Self::Loaded)
            }
            Value::String(path) => {
                let path = locate(Path::new(path.strip_prefix("file://").unwrap_or(path)), folder)?;
                let size = Image::size_of_file(&path)?;
                Ok(Self::File(path, size))
            }
            _ => Err(input_error!("it is {}; give a path, a data URL or bytes", quote(&source.to_string()))),
        }
    }
}

/// Where the rows of a data set have their images.
pub(crate) enum ImageColumn {
    /// One of the usual names, if what it holds looks like images. It may as well name a container's image.
    Usual,
    Named(String),
    None,
}

impl ImageColumn {
    pub fn of(data: &Data) -> Self {
        match data.image_column.as_deref() {
            None => Self::Usual,
            Some("") => Self::None,
            Some(name) => Self::Named(name.into()),
        }
    }

    /// Takes the images of `row`, and leaves a part for each in the `prompt` and any one response.
    pub fn take_images(
        &self,
        row: &Row<'_>,
        folder: Option<&Path>,
        prompt: &mut Prompt,
        responses: &mut [Prompt],
    ) -> Result<Vec<RowImage>> {
        let in_column = self.sources(row)?;
        if in_column.is_empty() && !has_image_part(prompt) && !responses.iter().any(has_image_part) {
            return Ok(Vec::new());
        }
        let mut messages = prompt.as_messages("user");
        // Many sets repeat the prompt in each response, which must not count its images again.
        for response in &mut *responses {
            if let Prompt::Messages(said) = response
                && said.len() > messages.len()
                && said.starts_with(&messages)
            {
                said.drain(..messages.len());
            }
        }
        let mut conversation = Vec::from_iter(&mut messages);
        match responses {
            [Prompt::Messages(said)] => conversation.extend(said),
            pair if pair.iter().any(has_image_part) => {
                return Err(input_error!("{}: only the prompt of a pair may have images; move them there", row.origin));
            }
            _ => {}
        }
        if matches!(self, Self::None) {
            conversation.iter_mut().for_each(|message| remove_empty_places(&mut message["content"]));
        }
        let sources = place(&mut conversation, in_column).with_context(|| row.origin.clone())?;
        *prompt = Prompt::Messages(messages);

        let read = |(source, number): (&Value, usize)| {
            RowImage::read(source, folder).with_context(|| format!("{}: image {number}", row.origin))
        };
        sources.iter().zip(1..).map(read).collect()
    }

    /// What the column holds for each image.
    fn sources(&self, row: &Row<'_>) -> Result<Vec<Value>> {
        let names = match self {
            Self::Usual => &USUAL_COLUMNS[..],
            Self::Named(name) => &[name.as_str()],
            Self::None => &[],
        };
        for name in names {
            let Some((_, stored)) = row.find(&[name])? else { continue };
            // A cell of a table holds a list as text.
            let stored = match serde_json::from_str(stored.get()).unwrap_or_default() {
                Value::String(text) if text.starts_with('[') => serde_json::from_str(&text).unwrap_or(text.into()),
                stored => stored,
            };
            let mut sources = if let Value::Array(sources) = stored { sources } else { vec![stored] };
            sources.retain(|source| !source.is_null() && source != "");
            if matches!(self, Self::Named(_)) || sources.iter().any(looks_like_image) {
                return Ok(sources);
            }
        }
        Ok(Vec::new())
    }
}

/// The image that `object` holds. Parquet's type has `bytes`, and a `path` that is then only a name.
fn inner_source(object: &Value) -> Option<&Value> {
    object.get("bytes").filter(|bytes| !bytes.is_null()).or_else(|| source_of_part(object))
}

fn looks_like_image(source: &Value) -> bool {
    match source {
        Value::String(text) => {
            let before_query = text.split('?').next().unwrap_or_default();
            let extension = before_query.rsplit_once('.').map_or("", |(_, extension)| extension.trim());
            text.starts_with("data:image/") || EXTENSIONS.iter().any(|known| known.eq_ignore_ascii_case(extension))
        }
        _ => tagged_bytes(source).is_some() || inner_source(source).is_some(),
    }
}

fn has_image_part(prompt: &Prompt) -> bool {
    let Prompt::Messages(messages) = prompt else { return false };
    messages.iter().filter_map(|message| message["content"].as_array()).flatten().any(is_image_part)
}

/// Leaves a bare part for each image in `conversation`, and returns the images' sources in that order.
///
/// Those `in_column` go to the parts that have no source, or else to each `<image>` in the text, or else before the
/// user's first words.
fn place(conversation: &mut [&mut Value], in_column: Vec<Value>) -> Result<Vec<Value>> {
    if !in_column.is_empty() && !image_parts(conversation).any(|part| source_of_part(part).is_none()) {
        conversation.iter_mut().for_each(|message| replace_text_marks(&mut message["content"]));
    }
    let has_parts = image_parts(conversation).next().is_some();
    if !has_parts && let Some(question) = conversation.iter_mut().find(|message| message["role"] == "user") {
        let images = std::iter::repeat_n(image_part(), in_column.len());
        question["content"] = images.chain(into_parts(question["content"].take())).collect();
    }

    let num_places = image_parts(conversation).filter(|part| source_of_part(part).is_none()).count();
    let num_parts = image_parts(conversation).count();
    // Some sets have each image twice: in its part, and in the column.
    if num_places != in_column.len() && !(num_places == 0 && num_parts == in_column.len()) {
        return Err(input_error!(
            "the conversation has a place for {num_places} image(s), but the column has {}; \
             correct the row, or check `data.image_column`",
            in_column.len()
        ));
    } else if num_parts > MOST_IMAGES {
        return Err(input_error!("it has {num_parts} images, and the limit is {MOST_IMAGES}; remove the row"));
    }
    let mut in_column = in_column.into_iter();
    let take_source = |part: &mut Value| {
        let stored = std::mem::replace(part, image_part());
        if source_of_part(&stored).is_some() { Some(stored) } else { in_column.next() }
    };
    Ok(image_parts(conversation).filter_map(take_source).collect())
}

fn image_parts<'a>(conversation: &'a mut [&mut Value]) -> impl Iterator<Item = &'a mut Value> {
    let contents = conversation.iter_mut().filter_map(|message| message.get_mut("content")?.as_array_mut());
    contents.flatten().filter(|part| is_image_part(part))
}

/// Removes the parts of `content` that wait for an image from a column.
fn remove_empty_places(content: &mut Value) {
    if let Value::Array(parts) = content {
        parts.retain(|part| !is_image_part(part) || source_of_part(part).is_some());
    }
}

/// Turns each `<image>` in the text of `content` into a part.
fn replace_text_marks(content: &mut Value) {
    if !content.to_string().contains(TEXT_MARK) {
        return;
    }
    let mut parts = Vec::new();
    for part in into_parts(content.take()) {
        let Some(text) = part["text"].as_str() else {
            parts.push(part);
            continue;
        };
        for (index, piece) in text.split(TEXT_MARK).enumerate() {
            parts.extend((index > 0).then(image_part));
            parts.extend(into_parts(piece.into()));
        }
    }
    *content = parts.into();
}

fn into_parts(content: Value) -> Vec<Value> {
    match content {
        Value::Array(parts) => parts,
        Value::String(text) if text.is_empty() => Vec::new(),
        Value::String(text) => vec![json!({"type": "text", "text": text})],
        other => vec![json!({"type": "text", "text": other.to_string()})],
    }
}

/// The file that `path` names, from `folder` or from the working directory. Rows are written for either.
fn locate(path: &Path, folder: Option<&Path>) -> Result<PathBuf> {
    let Some(beside_rows) = folder.map(|folder| folder.join(path)) else { return Ok(path.into()) };
    match (beside_rows.canonicalize(), path.canonicalize()) {
        (Ok(one), Ok(other)) if one != other => Err(input_error!(
            "{path:?} could be {one:?} or {other:?}; write the whole path, or run from another folder"
        )),
        (Err(_), Ok(_)) => Ok(path.into()),
        _ => Ok(beside_rows),
    }
}
