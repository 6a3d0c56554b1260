//! Fields that a later release has appended to a message: `#[serde(with = "trailer")]`.
//!
//! Such a field starts with a marker. A message that ends before the marker has the field's default
//! value, so whoever reads the field has no absent case to handle.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const MARKER: u8 = 1;

pub fn serialize<T: Serialize, S: Serializer>(value: &T, output: S) -> Result<S::Ok, S::Error> {
    (MARKER, value).serialize(output)
}

pub fn deserialize<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(
    input: D,
) -> Result<T, D::Error> {
    input.deserialize_tuple(2, TrailerVisitor(PhantomData))
}

struct TrailerVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + Default> Visitor<'de> for TrailerVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a trailer, or the end of the message")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<T, A::Error> {
        // Reading one byte can fail only at the end of the message.
        if !matches!(fields.next_element(), Ok(Some(MARKER))) {
            return Ok(T::default());
        }
        fields.next_element()?.ok_or(de::Error::missing_field("trailer"))
    }
}
