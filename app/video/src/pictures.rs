//! PNG pictures.

use std::{
    io::{self, BufReader},
    path::Path,
};

use heterovdiff_files::open_regular;

use crate::{
    Result, StagedFile, colour,
    recipe::{self, damaged},
    writing,
};

/// The empty chunk that ends every PNG file, with its checksum.
const END: &[u8] = b"\0\0\0\0IEND\xae\x42\x60\x82";

/// Writes one picture, planar RGB `[3][height][width]` in `[-1, 1]`, whole or not at all.
///
/// # Errors
/// If the size does not match, or the file cannot be written.
pub fn write_png(path: &Path, width: usize, height: usize, picture: &[f32]) -> Result<()> {
    writing(path, || {
        let bytes = encode(width, height, &colour::rgb8(picture), None)?;
        StagedFile::write_whole(path, &bytes)
    })
}

pub(crate) fn encode(
    width: usize,
    height: usize,
    rgb: &[u8],
    recipe: Option<&str>,
) -> io::Result<Vec<u8>> {
    let side = |pixels| u32::try_from(pixels).map_err(io::Error::other);
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, side(width)?, side(height)?);
    encoder.set_color(png::ColorType::Rgb);
    if let Some(recipe) = recipe {
        encoder.add_itxt_chunk(recipe::KEY.into(), recipe.into())?;
    }
    let mut writer = encoder.write_header()?;
    writer.write_image_data(rgb)?;
    writer.finish()?;
    Ok(bytes)
}

/// Reads the chunks before the pixels, and the last one.
pub(crate) fn read_recipe(path: &Path) -> io::Result<Option<String>> {
    let file = open_regular(path)?;
    let len = file.metadata()?.len();
    if recipe::read_range(&file, len.saturating_sub(END.len() as u64)..len)? != END {
        return damaged("it is truncated, or is not a PNG file");
    }
    let mut options = png::DecodeOptions::default();
    options.set_skip_ancillary_crc_failures(false);
    options.set_ignore_iccp_chunk(true);
    let mut decoder = png::Decoder::new_with_options(BufReader::new(file), options);
    decoder.set_limits(png::Limits {
        bytes: recipe::MAX_READ,
    });
    let reader = decoder.read_info()?;
    let mut texts = reader.info().utf8_text.iter();
    let Some(mut text) = texts.find(|text| text.keyword == recipe::KEY).cloned() else {
        return Ok(None);
    };
    text.decompress_text_with_limit(recipe::MAX_BYTES)?;
    Ok(Some(text.get_text()?))
}
