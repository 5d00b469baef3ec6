//! YUV4MPEG2.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
};

use crate::{Sink, Spec, StagedFile, recipe::damaged};

const MAGIC: &str = "YUV4MPEG2 ";
const FRAME: &[u8] = b"FRAME\n";
/// Readers ignore the parameters that start with X and that they do not know.
const RECIPE_TAG: &str = " XHVD=";
/// It keeps the header within the 96 bytes that FFmpeg 4 reads.
const MAX_RECIPE_BYTES: usize = 22;

pub(crate) struct Y4m {
    file: StagedFile,
}

impl Y4m {
    pub(crate) fn new(mut file: StagedFile, spec: Spec, recipe: Option<&str>) -> io::Result<Self> {
        let (width, height, fps) = (spec.width, spec.height, spec.fps);
        let fits = |text: &&str| {
            text.len() <= MAX_RECIPE_BYTES && text.bytes().all(|byte| byte.is_ascii_graphic())
        };
        let tag = recipe.filter(fits).map(|word| [RECIPE_TAG, word].concat());
        let tag = tag.unwrap_or_default();
        writeln!(
            file,
            "{MAGIC}W{width} H{height} F{fps}:1 Ip A1:1 C420jpeg XCOLORRANGE=LIMITED{tag}"
        )?;
        Ok(Self { file })
    }
}

pub(crate) fn read_recipe(file: &File) -> io::Result<Option<String>> {
    let mut header = Vec::new();
    BufReader::new(file.take(256)).read_until(b'\n', &mut header)?;
    let header = String::from_utf8_lossy(&header);
    let Some(parameters) = header.strip_prefix(MAGIC) else {
        return damaged("it is not a Y4M file");
    };
    let side = |letter| {
        let mut words = parameters.split(' ');
        words.find_map(|word| word.strip_prefix(letter)?.parse::<u16>().ok())
    };
    let pixels = side('W')
        .zip(side('H'))
        .map(|(w, h)| u64::from(w) * u64::from(h));
    let frame = FRAME.len() as u64 + pixels.unwrap_or(0) * 3 / 2;
    let frames = file.metadata()?.len().saturating_sub(header.len() as u64);
    if frames == 0 || !frames.is_multiple_of(frame) {
        return damaged("it does not hold whole frames of 4:2:0");
    }
    let tagged = parameters.split_once(RECIPE_TAG).map(|(_, rest)| rest);
    Ok(tagged.and_then(|rest| rest.split_whitespace().next().map(Into::into)))
}

impl Sink for Y4m {
    fn push(&mut self, _index: usize, frame: Vec<u8>) -> io::Result<()> {
        self.file.write_all(FRAME)?;
        self.file.write_all(&frame)
    }

    fn finish(self: Box<Self>) -> io::Result<()> {
        self.file.commit()
    }
}
