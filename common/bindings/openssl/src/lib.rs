//! A TLS 1.3 server whose clients have pre-shared keys, which rustls lacks. OpenSSL 3 is loaded when
//! it is first needed, so a binary starts on a machine without it.
//!
//! Internal to zcstore: this crate's interface may change in any release.

#[allow(unsafe_code)]
mod server;

pub use server::{TlsServer, check_library};
