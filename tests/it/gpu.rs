//! `bench gpu`.
