//! Holds the headers to their layouts, and the committed bindings to the headers.

#[cfg(feature = "bindgen")]
mod bindings;
mod layout;
