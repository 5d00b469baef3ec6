//! HeteroVDiff's build, audit and test automation.

fn main() {}
