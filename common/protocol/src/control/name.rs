//! The name of a pool's volume. It is only ever made by checking text, so it can be used as a file's
//! or an image's name and leads nowhere else.

use std::fmt;
use std::str::FromStr;

const MAX_PART_BYTES: usize = 96;

/// No other name starts with a dot.
const DRAFT: &str = ".zcstore-draft-";

/// `POOL/VOLUME`, or `POOL/VOLUME@SNAPSHOT`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pool: String,
    volume: String,
    snapshot: Option<String>,
}

/// Checks the name of a pool, a volume or a snapshot, which `what` says.
pub fn check_part(what: &str, part: &str) -> Result<(), String> {
    let is_allowed = |sign: char| sign.is_ascii_alphanumeric() || "._-:+".contains(sign);
    if part.len() <= MAX_PART_BYTES
        && part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.chars().all(is_allowed)
    {
        return Ok(());
    }
    Err(format!(
        "a {what}'s name has 1 to {MAX_PART_BYTES} letters, digits and signs of `._-:+`, all in \
         ASCII, and starts with a letter or a digit"
    ))
}

/// The `POOL/` that a name starts with. It stands for the pool itself.
pub fn pool_prefix(name: &str) -> Option<&str> {
    name.find('/').map(|slash| &name[..=slash])
}

impl Name {
    /// That of a volume which is being made, and has no other name yet.
    pub fn draft(&self, seconds: u64, random: u64) -> Self {
        let volume = format!("{DRAFT}{seconds:016x}{random:016x}");
        Self { pool: self.pool.clone(), volume, snapshot: None }
    }

    /// When a draft of this name was made, in seconds since 1970, if it is a draft's name.
    pub fn time_of_draft(volume: &str) -> Option<u64> {
        let is_token = |token: &&str| token.len() == 32 && !token.starts_with('+');
        let token = volume.strip_prefix(DRAFT).filter(is_token)?;
        u128::from_str_radix(token, 16).ok().map(|number| (number >> 64) as u64)
    }

    /// As [`FromStr`], but it also takes the name of a draft.
    pub fn parse_any(text: &str) -> Result<Self, String> {
        match text.split_once('/') {
            Some((pool, volume)) if Self::time_of_draft(volume).is_some() => {
                Ok(Self { pool: pool.into(), volume: volume.into(), snapshot: None })
            }
            _ => text.parse(),
        }
    }

    /// Whether it is that of a draft.
    pub fn is_draft(&self) -> bool {
        self.volume.starts_with(DRAFT)
    }

    /// The first part.
    pub fn pool(&self) -> &str {
        &self.pool
    }

    /// The second part.
    pub fn volume(&self) -> &str {
        &self.volume
    }

    /// The third part.
    pub fn snapshot(&self) -> Option<&str> {
        self.snapshot.as_deref()
    }

    /// That of the volume itself.
    pub fn without_snapshot(&self) -> Self {
        Self { snapshot: None, ..self.clone() }
    }

    /// All but the pool.
    pub fn within_pool(&self) -> String {
        let snapshot = self.snapshot.as_ref().map(|snapshot| format!("@{snapshot}"));
        format!("{}{}", self.volume, snapshot.unwrap_or_default())
    }

    /// What it names, for messages.
    pub fn kind(&self) -> &'static str {
        if self.snapshot.is_some() { "snapshot" } else { "volume" }
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (pool, rest) =
            text.split_once('/').ok_or("expected a pool and a volume, as in vms/web")?;
        let (volume, snapshot) =
            rest.split_once('@').map_or((rest, None), |(volume, rest)| (volume, Some(rest)));
        check_part("pool", pool)?;
        check_part("volume", volume)?;
        snapshot.map_or(Ok(()), |snapshot| check_part("snapshot", snapshot))?;
        Ok(Self { pool: pool.into(), volume: volume.into(), snapshot: snapshot.map(Into::into) })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.pool, self.within_pool())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_only_a_name() {
        let longest = format!("p/{}", "a".repeat(96));
        for good in ["p/a", "vms/disk.img", "p/a..b", "p/a@2027-01-03T10:00+01", &longest] {
            assert_eq!(good.parse::<Name>().unwrap().to_string(), good);
        }
        let too_long = format!("{longest}a");
        for bad in [
            "a",
            "p/",
            "/a",
            "p/..",
            "p/../a",
            "../a",
            "p/a/b",
            "p/-a",
            "p/.a",
            "p/a b",
            "p/a\n",
            "p/a\0",
            "p/ä",
            "p/a@",
            "p/@s",
            "p/a@s@t",
            "p/a@../s",
            &too_long,
            "p/.zcstore-draft-../../../../../../../../../../ab",
        ] {
            assert!(Name::parse_any(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn nobody_can_give_a_volume_the_name_of_a_draft() {
        let draft = "p/a".parse::<Name>().unwrap().draft(7, u64::MAX);
        assert_eq!(Name::time_of_draft(draft.volume()), Some(7));
        assert_eq!(Name::parse_any(&draft.to_string()), Ok(draft.clone()));
        assert!(draft.to_string().parse::<Name>().is_err());
    }
}
