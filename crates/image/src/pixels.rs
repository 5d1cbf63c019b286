//! Decoded pictures, and resizing them as transformers does.

use anyhow::Result;
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::DynamicImage;

use crate::image::Size;

const CHANNELS: usize = 3;

/// A picture in 8-bit RGB.
#[derive(Debug, Clone)]
pub struct Pixels {
    /// Its size.
    pub size: Size,
    /// Red, green and blue for each pixel, row by row.
    pub rgb: Vec<u8>,
}

impl Pixels {
    /// `decoded` on a white background.
    pub(crate) fn on_white(decoded: DynamicImage) -> Self {
        let size = Size { width: decoded.width() as usize, height: decoded.height() as usize };
        if !decoded.color().has_alpha() {
            return Self { size, rgb: decoded.into_rgb8().into_raw() };
        }
        let blend = |&[red, green, blue, alpha]: &[u8; 4]| {
            let alpha = u32::from(alpha);
            [red, green, blue].map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
        };
        Self { size, rgb: decoded.into_rgba8().as_chunks().0.iter().flat_map(blend).collect() }
    }

    /// The picture at `size`.
    ///
    /// torchvision resizes the rows, rounds to 8 bits, and then resizes the columns. At sharp edges the other
    /// order gives visibly different values, so each direction is a call of its own.
    pub(crate) fn resized(self, size: Size, filter: FilterType) -> Result<Self> {
        let with_new_width = Size { width: size.width, height: self.size.height };
        self.resampled(with_new_width, filter)?.resampled(size, filter)
    }

    fn resampled(self, size: Size, filter: FilterType) -> Result<Self> {
        if size == self.size {
            return Ok(self);
        }
        let mut rgb = vec![0; size.width * size.height * CHANNELS];
        let source = TypedImageRef::<U8x3>::from_buffer(self.size.width as u32, self.size.height as u32, &self.rgb)?;
        let mut target = TypedImage::<U8x3>::from_buffer(size.width as u32, size.height as u32, &mut rgb)?;
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        Resizer::new().resize_typed(&source, &mut target, &options)?;
        Ok(Self { size, rgb })
    }

    /// The squares of `side` pixels that make up the picture, row by row.
    pub(crate) fn squares(&self, side: usize) -> Vec<Self> {
        let row_bytes = self.size.width * CHANNELS;
        let square = |band: &[u8], column: usize| {
            let rows = band.chunks(row_bytes).map(|row| &row[column * side * CHANNELS..][..side * CHANNELS]);
            Self { size: Size { width: side, height: side }, rgb: Vec::from_iter(rows).concat() }
        };
        let bands = self.rgb.chunks(side * row_bytes);
        bands.flat_map(|band| (0..self.size.width / side).map(move |column| square(band, column))).collect()
    }
}
