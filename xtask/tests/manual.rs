//! The manual's links lead somewhere, its Rust is compiled, and its diffs fit the code.

use std::{fs, path::Path, process::Command};

/// Whether `link`, on `page`, names a file, and if it has an anchor, a heading of that file.
fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let other = page.with_file_name(file);
    let target = if file.is_empty() { page } else { &other };
    let is_dropped = |c: char| !c.is_alphanumeric() && !" -_".contains(c);
    let anchor_of = |line: &str| line.replace(is_dropped, "").trim().replace(' ', "-");
    let text = fs::read_to_string(target).unwrap_or_default();
    let mut headings = text.lines().filter(|line| line.starts_with('#'));
    let is_heading = headings.any(|line| anchor_of(line).to_lowercase() == anchor);
    target.exists() && (anchor.is_empty() || is_heading)
}

/// Whether `code` has the lines of `hunk`, before it is applied or after.
fn fits(code: &str, hunk: &str) -> bool {
    ['+', '-'].into_iter().any(|absent| {
        let kept = hunk.lines().filter(|line| !line.starts_with(absent));
        let lines: Vec<_> = kept.skip(1).map(|it| it.get(1..).unwrap_or("")).collect();
        code.contains(&lines.join("\n"))
    })
}

/// Whether `page` is the project's, and not that of a model downloaded into the checkout.
fn is_ours(page: &&str) -> bool {
    let is_a_crates = Path::new(page).with_file_name("Cargo.toml").exists();
    is_a_crates || page.starts_with("docs/") || page.starts_with("tests/")
}

#[test]
fn the_manual_matches_the_checkout() {
    std::env::set_current_dir("..").unwrap();
    let read = |path: &str| fs::read_to_string(path).expect(path);
    // Not git's list, since a source archive has none.
    let search = ". -name target -prune -o -name *.md -printf %P\\n".split(' ');
    let pages = Command::new("find").args(search).output().unwrap().stdout;
    let pages = String::from_utf8(pages).unwrap();
    assert!(pages.contains("README.md"), "no page was found");
    for page in pages.lines().filter(is_ours) {
        let text = read(page);
        for (link, _) in text.split("](").skip(1).filter_map(|s| s.split_once(')')) {
            let is_sound = link.starts_with("http") || leads_somewhere(page.as_ref(), link);
            assert!(is_sound, "{page} has a broken link: {link}");
        }
        let is_listed = read("examples/common/manual.rs").contains(&format!("\"{page}\""));
        let is_compiled = is_listed || !text.contains("```rust");
        assert!(is_compiled, "add {page} to examples/common/manual.rs");
        for diff in text.split("\n--- ").skip(1) {
            let mut hunks = diff.split("\n```").next().unwrap().split("\n@@");
            let code = read(hunks.next().unwrap());
            hunks.for_each(|hunk| assert!(fits(&code, hunk), "{page} is stale at @@{hunk}"));
        }
    }
}
