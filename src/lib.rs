//! Joins the Wan model (`heterovdiff-wan`) to the engines (`heterovdiff-host`). The `heterovdiff`
//! command is a thin layer over this library, which neither parses arguments nor prints.

pub mod decoding;
