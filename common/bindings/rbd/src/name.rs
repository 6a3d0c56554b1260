//! An image's name, as the `rbd` tool takes it.

use std::fmt;
use std::str::FromStr;

const EXPECTED: &str =
    "expected POOL/IMAGE or POOL/NAMESPACE/IMAGE, and perhaps @SNAPSHOT, as in rbd/disk";

/// `POOL/IMAGE` or `POOL/NAMESPACE/IMAGE`, and perhaps `@SNAPSHOT`. No part has a control character.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "each is the part that it names")]
pub struct ImageName {
    pub pool: String,
    pub namespace: Option<String>,
    pub image: String,
    pub snapshot: Option<String>,
}

impl FromStr for ImageName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (path, snapshot) =
            text.split_once('@').map_or((text, None), |(path, it)| (path, Some(it)));
        let is_sound = |part: &str| {
            !part.is_empty()
                && part.trim() == part
                && !part.contains(|it: char| it.is_control() || "/@".contains(it))
        };
        let parts: Vec<_> = path.split('/').collect();
        let is_whole = parts.iter().copied().chain(snapshot).all(is_sound);
        let (pool, namespace, image) = match parts[..] {
            [pool, image] if is_whole => (pool, None, image),
            [pool, namespace, image] if is_whole => (pool, Some(namespace.into()), image),
            _ => return Err(EXPECTED.into()),
        };
        Ok(Self {
            pool: pool.into(),
            namespace,
            image: image.into(),
            snapshot: snapshot.map(Into::into),
        })
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/", self.pool)?;
        self.namespace.iter().try_for_each(|it| write!(f, "{it}/"))?;
        f.write_str(&self.image)?;
        self.snapshot.iter().try_for_each(|it| write!(f, "@{it}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_reads_back_as_it_was_written_or_is_refused() {
        for text in ["rbd/a", "rbd/space/a", "rbd/a@monday", "rbd/space/a b@c"] {
            assert_eq!(text.parse::<ImageName>().unwrap().to_string(), text);
        }
        for text in [
            "",
            "a",
            "/a",
            "rbd/",
            "rbd//a",
            "a/b/c/d",
            "rbd/a@",
            "rbd/a@b@c",
            "rbd/a@b/c",
            "rbd/a ",
            "rbd/a\0",
        ] {
            assert!(text.parse::<ImageName>().is_err(), "{text:?}");
        }
    }
}
