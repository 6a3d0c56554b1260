//! bindgen's output for the DOCA SDK that is installed. It is empty without the `doca` feature.
//!
//! The SDK's headers are proprietary, so neither they nor bindings made from them are kept here.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#![allow(nonstandard_style, clippy::all, rustdoc::all)]

#[cfg(feature = "doca")]
include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
