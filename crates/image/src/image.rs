//! An image file, and the limits that it is held to before it is decoded.

use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tidepool_config::input_error;
use tidepool_quote::{quote, shorten_message};

use crate::pixels::Pixels;

/// The size of the largest image file.
pub const MOST_IMAGE_BYTES: usize = 32 << 20;
/// The most pixels in an image. A small file can claim billions.
pub const MOST_IMAGE_PIXELS: usize = 64 << 20;
/// The longest side of an image. Resizing takes memory for each row and column, however few the pixels are.
const LONGEST_SIDE: u32 = 65_535;
/// The most images in one conversation.
pub const MOST_IMAGES: usize = 256;

/// A digest of an image's file. It is cryptographic, since a server shares work among its clients by it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImageId(u128);

impl fmt::Display for ImageId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", self.0)
    }
}

/// The size of a picture, in pixels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    /// From left to right.
    pub width: usize,
    /// From top to bottom.
    pub height: usize,
}

/// An image file whose header has been read, and is within the limits. Copies share the bytes.
///
/// In JSON it is a data URL.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Image {
    id: ImageId,
    size: Size,
    format: ImageFormat,
    bytes: Arc<[u8]>,
}

impl Image {
    /// The image in the file `bytes`. Its pixels are not decoded.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self> {
        check_length(bytes.len() as u64)?;
        let Header { size, format, .. } = Header::read(Cursor::new(&bytes))?;
        let digest = Sha256::digest(&bytes);
        let id = ImageId(u128::from_be_bytes(std::array::from_fn(|index| digest[index])));
        Ok(Self { id, size, format, bytes: bytes.into() })
    }

    /// The image in a URL such as `data:image/png;base64,...`. Any other kind of URL is refused, and not fetched.
    pub fn from_data_url(url: &str) -> Result<Self> {
        let Some((_, encoded)) = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")) else {
            return Err(input_error!(
                "{} is not a data URL, and no image is fetched; write it as `data:image/png;base64,...`",
                quote(url)
            ));
        };
        // Some encoders break lines, and some leave the padding out.
        let digits = Vec::from_iter(encoded.bytes().filter(|&byte| !byte.is_ascii_whitespace() && byte != b'='));
        check_length(digits.len() as u64 / 4 * 3)?;
        let bytes = BASE64_STANDARD_NO_PAD.decode(digits);
        Self::from_bytes(bytes.map_err(|error| input_error!("its data URL is not valid base64: {error}"))?)
    }

    /// The image in the file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let mut file = open_file(path)?.take(MOST_IMAGE_BYTES as u64 + 1);
        file.read_to_end(&mut bytes).map_err(|error| cannot_read(path, &error))?;
        Self::from_bytes(bytes)
    }

    /// The [`size`](Self::size) of the image at `path`. It checks what [`open`](Self::open) does, from the header.
    pub fn size_of_file(path: &Path) -> Result<Size> {
        Ok(Header::read(BufReader::new(open_file(path)?))?.size)
    }

    /// The digest of its file.
    pub fn id(&self) -> ImageId {
        self.id
    }

    /// Its size, once any EXIF orientation has been applied.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The file.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// A name for the file, which no other image has.
    pub fn file_name(&self) -> String {
        format!("{}.{}", self.id, self.format.extensions_str()[0])
    }

    /// Its pixels as a viewer shows them: upright, and on white where it is transparent.
    pub fn decode(&self) -> Result<Pixels> {
        let Header { decoder, orientation, .. } = Header::read(Cursor::new(&self.bytes))?;
        let mut decoded = DynamicImage::from_decoder(decoder).map_err(undecodable)?;
        decoded.apply_orientation(orientation);
        Ok(Pixels::on_white(decoded))
    }
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.file_name())
    }
}

impl From<Image> for String {
    fn from(image: Image) -> Self {
        format!("data:{};base64,{}", image.format.to_mime_type(), BASE64_STANDARD.encode(&image.bytes))
    }
}

impl TryFrom<String> for Image {
    type Error = anyhow::Error;

    fn try_from(url: String) -> Result<Self> {
        Self::from_data_url(&url)
    }
}

/// A file's header, with the decoder that can read the rest.
struct Header<'a> {
    size: Size,
    format: ImageFormat,
    orientation: Orientation,
    decoder: Box<dyn ImageDecoder + 'a>,
}

impl<'a> Header<'a> {
    /// The format follows from the contents, since files are often named for another.
    fn read(file: impl BufRead + Seek + 'a) -> Result<Self> {
        let reader = ImageReader::new(file).with_guessed_format()?;
        let Some(format) = reader.format().filter(ImageFormat::reading_enabled) else {
            return Err(input_error!("it is not a PNG, JPEG, WebP, GIF or BMP file; convert it to one"));
        };
        let mut decoder = reader.into_decoder().map_err(undecodable)?;
        let (width, height) = decoder.dimensions();
        if !(1..=MOST_IMAGE_PIXELS).contains(&(width as usize * height as usize)) {
            return Err(input_error!(
                "it has {width} x {height} pixels, and the limit is {MOST_IMAGE_PIXELS} in all; scale it down"
            ));
        } else if width.max(height) > LONGEST_SIDE {
            return Err(input_error!(
                "it has {width} x {height} pixels, and the limit is {LONGEST_SIDE} on a side; scale it down"
            ));
        }
        let orientation = decoder.orientation().map_err(undecodable)?;
        let size = match orientation {
            Orientation::Rotate90
            | Orientation::Rotate270
            | Orientation::Rotate90FlipH
            | Orientation::Rotate270FlipH => Size { width: height as usize, height: width as usize },
            _ => Size { width: width as usize, height: height as usize },
        };
        Ok(Self { size, format, orientation, decoder: Box::new(decoder) })
    }
}

fn check_length(bytes: u64) -> Result<()> {
    if bytes > MOST_IMAGE_BYTES as u64 {
        return Err(input_error!("it is over the limit of {} MiB; scale it down", MOST_IMAGE_BYTES >> 20));
    }
    Ok(())
}

fn open_file(path: &Path) -> Result<File> {
    // Opening a pipe would wait for a writer, so the kind of file is checked first.
    let metadata = path.metadata().map_err(|error| cannot_read(path, &error))?;
    if !metadata.is_file() {
        return Err(input_error!("{} is not a file; name an image file", quote(&path.to_string_lossy())));
    }
    check_length(metadata.len())?;
    File::open(path).map_err(|error| cannot_read(path, &error))
}

fn cannot_read(path: &Path, error: &std::io::Error) -> anyhow::Error {
    input_error!("cannot read {path:?}: {error}; check the path")
}

fn undecodable(error: ImageError) -> anyhow::Error {
    input_error!("it cannot be decoded: {}; replace the file", shorten_message(&error.to_string()))
}
