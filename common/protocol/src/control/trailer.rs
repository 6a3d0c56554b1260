//! Fields that were appended to a message after the first release.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The byte that starts a trailer.
const PRESENT: u8 = 1;

/// A message's last field, which an older peer neither sends nor reads. To add more fields later,
/// end `T` with a trailer of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trailer<T>(pub Option<T>);

impl<T> Trailer<T> {
    /// What an older peer sends.
    pub const NONE: Self = Self(None);
}

impl<T> From<T> for Trailer<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Serialize> Serialize for Trailer<T> {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(value) => (PRESENT, value).serialize(output),
            None => ().serialize(output),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Trailer<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_tuple(2, TrailerVisitor(PhantomData))
    }
}

struct TrailerVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TrailerVisitor<T> {
    type Value = Trailer<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a trailer, or the end of the message")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        // Reading one byte can fail only at the end of the message.
        if !matches!(fields.next_element(), Ok(Some(PRESENT))) {
            return Ok(Trailer::NONE);
        }
        fields.next_element::<T>()?.map(Trailer::from).ok_or(de::Error::missing_field("trailer"))
    }
}
