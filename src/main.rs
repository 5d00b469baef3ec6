//! The `heterovdiff` command.

fn main() {}
