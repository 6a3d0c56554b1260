//! What the fuzz targets share.

use std::fmt::Debug;
use std::io::Write;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;
use zcstore_protocol::control::{decode, encode};

/// The message in `bytes`, if there is one. Asserts that it survives being sent on, and that bytes
/// after it change nothing.
pub fn round_trip<T: Serialize + DeserializeOwned + PartialEq + Debug>(bytes: &[u8]) -> Option<T> {
    let message: T = decode(bytes).ok()?;
    let mut again = encode(&message).unwrap();
    assert!(again.len() <= bytes.len());
    assert_eq!(decode::<T>(&again).unwrap(), message);
    if again.len() < bytes.len() {
        again.push(0xFF);
        assert_eq!(decode::<T>(&again).unwrap(), message);
    }
    Some(message)
}

/// `stream` as a network might deliver it, with the lengths of the pieces drawn from `cuts`.
pub fn pieces(mut stream: &[u8], cuts: [u8; 4]) -> impl Iterator<Item = &[u8]> {
    cuts.into_iter().cycle().map_while(move |cut| {
        let length = (1 + usize::from(cut).pow(2) / 16).min(stream.len());
        stream.split_off(..length).filter(|piece| !piece.is_empty())
    })
}

/// A file that holds `bytes`.
pub fn file_of(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}
