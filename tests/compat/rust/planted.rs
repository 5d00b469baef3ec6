//! The macros notice each kind of break, in a library that is small enough to compile many times.

use std::{fs, process::Command};

const LIBRARY: &str = "mod library {
    pub type Alias = u8;
    pub const LIMIT: u32 = 1;
    pub struct Size { pub rows: usize }
    pub struct Handle(Box<u8>);
    pub enum Engine { Npu, Gpu }
    pub enum Error { Short(u16) }
    pub const fn count(_: &Size) -> i8 { 0 }
}";
const LIST: &str = "
    paths!(library::{Alias});
    values!(u32 = library::LIMIT);
    implements!(library::Handle: Send);
    fields!(library::Size { rows: usize });
    variants!(library::Engine { Npu = 0, Gpu = 1 });
    variants!(library::Error { Short { 0: u16 } });
    function!(@const library::count(size: &library::Size) -> i8);";

fn compiles(library: &str) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let source = [include_str!("macros.rs"), library, LIST].concat();
    fs::write(folder.path().join("user.rs"), source).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args("--edition=2024 --crate-type=lib --emit=metadata user.rs".split(' '));
    let output = rustc.current_dir(&folder).output().unwrap();
    output.status.success()
}

#[test]
fn each_planted_break_fails_to_compile() {
    assert!(compiles(LIBRARY));
    for (released, changed) in [
        ("Alias", "Renamed"),
        ("count", "renamed"),
        ("const fn", "fn"),
        ("i8", "i16"),
        ("u32", "u64"),
        ("usize", "isize"),
        ("usize", "usize, pub columns: usize"),
        ("Npu, Gpu", "Gpu, Npu"),
        ("Npu, Gpu", "Npu, Gpu, Cpu"),
        ("u16", "u128"),
        ("Box", "std::rc::Rc"),
    ] {
        assert!(!compiles(&LIBRARY.replace(released, changed)), "{changed}");
    }
}
