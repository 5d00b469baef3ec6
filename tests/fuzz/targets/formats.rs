//! The readers of weight files: PyTorch, GGUF and safetensors, with their scales and vocabularies.
//!
//! A pickle that changes its length would break the archive around it. So an input is a whole file,
//! or a pickle, which is then packed with the sample's storages.

#![no_main]

mod frugal;
mod seeds;

use std::io::Write;
use std::sync::LazyLock;

use heterovdiff_wan::probe::WeightFile;
use heterovdiff_wan::{Error, Result};
use rawzip::{ZipArchive, ZipArchiveWriter};

macro_rules! golden {
    ($name:literal) => {
        include_bytes!(concat!("../../golden/formats/", $name)).as_slice()
    };
}

const ARCHIVES: [&[u8]; 2] = [golden!("views.pt"), golden!("views-protocol-4.pt")];
const OTHERS: [&[u8]; 3] = [
    golden!("scaled.safetensors"),
    golden!("blocks.gguf"),
    golden!("vocabulary.gguf"),
];
/// An input that starts with this is a pickle.
const PICKLE: u8 = 0x80;

type Entries = Vec<(String, &'static [u8])>;

static STORAGES: LazyLock<Entries> = LazyLock::new(|| entries(ARCHIVES[0], "/data/"));

/// The files of `archive` whose names have `part`.
fn entries(archive: &'static [u8], part: &str) -> Entries {
    let archive = ZipArchive::from_slice(archive).unwrap();
    let records = archive.entries().map(Result::unwrap);
    let all = records.map(|record| {
        let name = String::from_utf8_lossy(record.file_path().as_bytes()).into_owned();
        let entry = archive.get_entry(record.wayfinder()).unwrap();
        let (start, end) = entry.compressed_data_range();
        (name, &archive.get_ref()[start as usize..end as usize])
    });
    all.filter(|(name, _)| name.contains(part)).collect()
}

fn packed(pickle: &[u8]) -> Vec<u8> {
    let mut archive = ZipArchiveWriter::new(Vec::new());
    let storages = STORAGES.iter().map(|(name, bytes)| (name.as_str(), *bytes));
    for (name, bytes) in storages.chain([("views/data.pkl", pickle)]) {
        let (mut entry, config) = archive.new_file(name).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        writer.write_all(bytes).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap()
}

/// Returns every error, since one tensor's does not stop the next being read.
fn exercise(input: &[u8]) -> Vec<Error> {
    let bytes = match input {
        [PICKLE, ..] => packed(input),
        _ => input.to_vec(),
    };
    let file = match WeightFile::parse(bytes) {
        Ok(file) => file,
        Err(error) => return vec![error],
    };
    let read = |(name, shape): (&str, &[usize])| -> Result<()> {
        if name == "spiece_model" {
            return file
                .tokens("\u{ad}a fox_ \u{b2} \u{732b}\u{2026}")
                .map(drop);
        }
        let rows = shape.first().copied().unwrap_or(1);
        let whole = file.rows(name, 0..rows)?;
        assert!(shape.contains(&0) || whole.len() == shape.iter().product::<usize>());
        assert!(whole.ends_with(&file.rows(name, rows / 2..rows)?));
        Ok(())
    };
    let tensors = file.shapes().into_iter().take(64);
    tensors.filter_map(|tensor| read(tensor).err()).collect()
}

fn start() {
    let pickles = ARCHIVES.map(|archive| entries(archive, "data.pkl")[0].1);
    let inputs = [&ARCHIVES[..], &OTHERS, &pickles].concat();
    for input in &inputs {
        let errors = exercise(input);
        assert!(errors.is_empty(), "{errors:?}");
    }
    seeds::plant(inputs.into_iter().map(<[u8]>::to_vec));
}

libfuzzer_sys::fuzz_target!(init: start(), |input: &[u8]| {
    for message in exercise(input).iter().map(Error::to_string) {
        assert!(message.len() < 2000 && !message.contains('\n'), "{message}");
    }
});
