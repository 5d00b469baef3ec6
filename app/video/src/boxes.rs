//! What the `mp4` crate lacks: `moov` before the frames, and the comment item.
//!
//! Its reader trusts a box's size, so a file from elsewhere is walked here instead.

use std::{
    fs::File,
    io::{self, Cursor, Seek, SeekFrom},
    ops::Range,
    os::unix::fs::FileExt,
};

use mp4::{BoxHeader, HEADER_SIZE, MoovBox, ReadBox, WriteBox};

use crate::recipe::{self, damaged};

type Kind = [u8; 4];

const COMMENT: Kind = *b"\xa9cmt";
/// A version and flags, which come before the children of `meta`.
const FULL_BOX: [u8; 4] = [0; 4];
/// Says that the metadata is a list of iTunes items.
const HANDLER: &[u8] = b"\0\0\0\0\0\0\0\0mdirappl\0\0\0\0\0\0\0\0\0";
/// The type "UTF-8", and no locale.
const TEXT: [u8; 8] = [0, 0, 0, 1, 0, 0, 0, 0];
/// Ends the walk of a file that is nothing but tiny boxes.
const MAX_BOXES: usize = 1 << 16;

pub(crate) fn io_error(error: mp4::Error) -> io::Error {
    match error {
        mp4::Error::IoError(error) => error,
        other => io::Error::other(other),
    }
}

/// The contents of the first box of this kind among those that fill `within`.
fn find(file: &File, within: Range<u64>, kind: Kind) -> io::Result<Option<Range<u64>>> {
    let (mut reader, mut at, mut found) = (file, within.start, None);
    for _ in 0..MAX_BOXES {
        if at >= within.end {
            return Ok(found);
        }
        reader.seek(SeekFrom::Start(at))?;
        let header = BoxHeader::read(&mut reader).map_err(io_error)?;
        let start = reader.stream_position()?;
        let end = match header.size {
            0 => Some(within.end),
            size => (start - HEADER_SIZE).checked_add(size),
        };
        let Some(end) = end.filter(|end| (start..=within.end).contains(end)) else {
            return damaged("it is truncated, or is not an MP4 file");
        };
        if u32::from(header.name).to_be_bytes() == kind {
            found.get_or_insert(start..end);
        }
        at = end;
    }
    damaged("it has too many boxes")
}

/// The contents of `mdat` and of `moov`.
fn frames_and_index(file: &File) -> io::Result<[Range<u64>; 2]> {
    let len = file.metadata()?.len();
    match (find(file, 0..len, *b"mdat")?, find(file, 0..len, *b"moov")?) {
        (Some(frames), Some(index)) => Ok([frames, index]),
        _ => damaged("it is truncated, or is not an MP4 file"),
    }
}

pub(crate) fn read_comment(file: &File) -> io::Result<Option<String>> {
    let [_, mut contents] = frames_and_index(file)?;
    let path = [
        (*b"udta", 0),
        (*b"meta", FULL_BOX.len()),
        (*b"ilst", 0),
        (COMMENT, 0),
        (*b"data", TEXT.len()),
    ];
    for (kind, prefix) in path {
        let Some(inner) = find(file, contents, kind)? else {
            return Ok(None);
        };
        contents = inner.end.min(inner.start + prefix as u64)..inner.end;
    }
    let text = String::from_utf8(recipe::read_range(file, contents)?);
    text.map(Some).or(damaged("its comment is not UTF-8"))
}

fn boxed(kind: Kind, parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let size = HEADER_SIZE as u32 + contents.len() as u32;
    [&size.to_be_bytes(), &kind, &contents[..]].concat()
}

fn user_data(comment: &str) -> Vec<u8> {
    let item = boxed(COMMENT, &[&boxed(*b"data", &[&TEXT, comment.as_bytes()])]);
    let (handler, list) = (boxed(*b"hdlr", &[HANDLER]), boxed(*b"ilst", &[&item]));
    boxed(*b"udta", &[&boxed(*b"meta", &[&FULL_BOX, &handler, &list])])
}

/// `moov` with `extra` as its last child, for frames that lie `shift` bytes further on.
fn shifted(mut moov: MoovBox, shift: u64, extra: &[u8]) -> io::Result<Vec<u8>> {
    for track in &mut moov.traks {
        let table = &mut track.mdia.minf.stbl;
        let narrow = table.stco.take().map(|table| table.entries);
        let wide = &mut table.co64.get_or_insert_default().entries;
        wide.extend(narrow.into_iter().flatten().map(u64::from));
        wide.iter_mut().for_each(|offset| *offset += shift);
        if let Ok(narrow) = wide.iter().map(|&offset| u32::try_from(offset)).collect() {
            table.stco.get_or_insert_default().entries = narrow;
            table.co64 = None;
        }
    }
    let mut bytes = Vec::new();
    moov.write_box(&mut bytes).map_err(io_error)?;
    Ok(boxed(*b"moov", &[&bytes[HEADER_SIZE as usize..], extra]))
}

/// Turns the muxer's `ftyp mdat moov` into `ftyp moov mdat`, in place, so that it plays from a pipe.
pub(crate) fn put_index_first(file: &File, comment: Option<&str>) -> io::Result<()> {
    const CHUNK: u64 = 256 << 10;
    let [frames, index] = frames_and_index(file)?;
    let start = find(file, 0..frames.end, *b"ftyp")?.map_or(0, |brands| brands.end);
    let mut old = Cursor::new(recipe::read_range(file, frames.end..index.end)?);
    let size = BoxHeader::read(&mut old).map_err(io_error)?.size;
    let moov = MoovBox::read_box(&mut old, size).map_err(io_error)?;
    let extra = comment.map(user_data).unwrap_or_default();
    // The shift is the box's own size, which grows if an offset then needs 64 bits.
    let mut shift = 0;
    let moov = loop {
        let bytes = shifted(moov.clone(), shift, &extra)?;
        if bytes.len() as u64 == shift {
            break bytes;
        }
        shift = bytes.len() as u64;
    };
    for chunk in (0..(frames.end - start).div_ceil(CHUNK)).rev() {
        let from = start + chunk * CHUNK;
        let bytes = recipe::read_range(file, from..frames.end.min(from + CHUNK))?;
        file.write_all_at(&bytes, from + shift)?;
    }
    file.write_all_at(&moov, start)?;
    file.set_len(frames.end + shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offsets_that_pass_4_gib_become_wide() {
        let mut moov = MoovBox::default();
        moov.traks.push(Default::default());
        let table = &mut moov.traks[0].mdia.minf.stbl;
        table.stco.get_or_insert_default().entries = vec![48, u32::MAX - 9];
        let has = |shift, wanted: &[u8]| {
            let bytes = shifted(moov.clone(), shift, &[]).unwrap();
            bytes.windows(wanted.len()).any(|part| part == wanted)
        };
        assert!(has(9, b"stco\0\0\0\0\0\0\0\x02\0\0\0\x39\xff\xff\xff\xff") && !has(9, b"co64"));
        assert!(has(10, b"\0\0\0\0\0\0\0\x3a\0\0\0\x01\0\0\0\0") && !has(10, b"stco"));
    }
}
