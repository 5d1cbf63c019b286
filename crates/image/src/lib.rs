//! Images, from a file's bytes to the pixels that an encoder takes. This crate never sees a tensor.
//!
//! An [`Image`] is a file that is within the limits. It stays encoded until its pixels are needed, so holding one costs
//! little. An [`ImageProcessor`] says how many tokens it takes, and resizes it as the model's own processor does.
//! [`PlacedImages`] say which tokens of a sequence stand for which image.

mod image;
mod parts;
mod pixels;
mod placed;
mod processor;
mod table;

pub use self::image::{Image, ImageId, MOST_IMAGE_BYTES, MOST_IMAGE_PIXELS, MOST_IMAGES, Size};
pub use self::parts::{content_field, image_part, is_image_part, source_of_part, take_images};
pub use self::pixels::Pixels;
pub use self::placed::{ImageToken, PlacedImage, PlacedImages};
pub use self::processor::{EncoderInput, ImageProcessor, Tiling};
pub use self::table::ImageTable;
