use tempfile::TempDir;

use super::*;

/// FIPS 180's digest of `abc`.
const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

const APPENDS_C: &str = "
import pathlib, sys
_, i, source, o, folder = sys.argv
assert (i, o) == ('-i', '-o')
source = pathlib.Path(source)
(pathlib.Path(folder) / source.name).write_bytes(source.read_bytes() + b'c')
";

/// A folder that holds a library, and that is an SDK if it has a `signer`.
fn sign_with(folder: &TempDir, contents: &str, signer: Option<&str>) -> Result<Entry> {
    let library = folder.path().join(LIBRARY);
    fs::write(&library, contents)?;
    if let Some(script) = signer {
        fs::create_dir_all(folder.path().join("tools/elfsigner"))?;
        fs::write(folder.path().join(SIGNER), script)?;
    }
    let signer = signer_in(folder.path());
    Ok(manifest(&[(Arch::V79, library)], signer.as_deref())?
        .libraries
        .remove(0))
}

#[test]
fn without_a_signer_the_manifest_lists_the_unsigned_file() {
    let entry = sign_with(&TempDir::new().unwrap(), "abc", None).unwrap();
    assert_eq!(
        (&*entry.arch, entry.signed, entry.bytes, &*entry.sha256),
        ("v79", false, 3, ABC)
    );
}

#[test]
fn with_a_signer_the_manifest_lists_what_it_wrote() {
    let folder = TempDir::new().unwrap();
    let entry = sign_with(&folder, "ab", Some(APPENDS_C)).unwrap();
    assert_eq!((entry.signed, &*entry.sha256), (true, ABC));
    assert_eq!(entry.file, folder.path().join("signed").join(LIBRARY));
}

#[test]
fn a_signer_that_fails_or_writes_nothing_is_an_error() {
    let folder = TempDir::new().unwrap();
    sign_with(&folder, "ab", Some(APPENDS_C)).unwrap();
    for (script, words) in [("", "wrote no"), ("raise SystemExit(3)", "exit status: 3")] {
        let error = sign_with(&folder, "ab", Some(script))
            .err()
            .unwrap()
            .to_string();
        assert!(error.contains(words), "{error}");
    }
}
