//! A seeded checkpoint of DCM-Wan2.1's size.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use super::files::WEIGHTS;
use super::synthetic::REAL;
use super::{assert_refused, command, limited};
use crate::support::Run;

#[test]
#[ignore = "writes 8 GB to the temporary folder"]
fn the_real_size_converts_within_1_gib() {
    let (checkpoint, tensors) = REAL.write();
    let weights = checkpoint.join("transformer").join(WEIGHTS);
    let bytes = weights.metadata().unwrap().len();
    assert_eq!((tensors, (bytes as f64 / 1e7).round()), (1317, 616.0));

    // This limit counts all private memory, whether it is touched or not.
    let artifact = checkpoint.join("model.hvd");
    let convert = command(&[&"convert", &checkpoint, &"-o", &artifact, &"--json"]);
    let report = limited("ulimit -d 1048576", &convert).prints_json();
    let mebibytes = |key: &str| report[key].as_f64().unwrap() / f64::from(1 << 20);
    println!(
        "blocks {:.1} MiB, file {:.1} MiB",
        mebibytes("all_block_bytes"),
        mebibytes("file_bytes")
    );
    assert!(mebibytes("all_block_bytes") <= 1430.0);

    // The slowest refusal there is: a fault in the last bytes that are verified.
    let last = report["sections"].as_array().unwrap().last().unwrap();
    let file = OpenOptions::new().write(true).open(&artifact).unwrap();
    file.write_all_at(b"damage", last["offset"].as_u64().unwrap())
        .unwrap();
    assert_refused(
        &command(&[&"inspect", &artifact]),
        &["block.29", "checksum"],
    );

    OpenOptions::new()
        .write(true)
        .open(&weights)
        .unwrap()
        .set_len(bytes - 1)
        .unwrap();
    assert_refused(&convert, &["truncated"]);
}
