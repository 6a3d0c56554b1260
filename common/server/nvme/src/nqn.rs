//! The names of hosts and subsystems.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use zcstore_os::host;
use zcstore_protocol::control::{ClientId, VolumeId, shown_name};

const MAX_BYTES: usize = 223;
const DISCOVERY: &str = "nqn.2014-08.org.nvmexpress.discovery";
const PREFIX: &str = "nqn.2027-01.zcstore:";

/// An NVMe Qualified Name. It is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nqn(Arc<str>);

/// What a subsystem's name leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subsystem<'a> {
    /// The list of the others.
    Discovery,
    /// The volume with this id, which is found by this name.
    Volume(&'a str, VolumeId),
}

impl Nqn {
    /// The name of a volume's subsystem, unless that would be too long.
    ///
    /// It has the volume's id, because a host that reconnects replays its writes before it looks at
    /// the namespace. They must not reach another volume that has got the name.
    pub fn of_volume(name: &str, id: VolumeId) -> Option<Self> {
        format!("{PREFIX}{}:{}", Self::spelling(name), hex::encode(id.0)).parse().ok()
    }

    /// A volume's name as it stands in its subsystem's. Hosts cannot pass on spaces or commas.
    pub fn spelling(name: &str) -> String {
        let is_plain = |sign: char| sign.is_ascii_alphanumeric() || "._-:+/@".contains(sign);
        shown_name(name).replace(|sign| !is_plain(sign), "_")
    }

    /// The subsystem that it names, if that can be one of ours.
    pub fn subsystem(&self) -> Option<Subsystem<'_>> {
        if self.as_str() == DISCOVERY {
            return Some(Subsystem::Discovery);
        }
        let (name, id) = self.0.strip_prefix(PREFIX)?.rsplit_once(':')?;
        let id = VolumeId(hex::FromHex::from_hex(id).ok()?);
        (Self::of_volume(name, id)? == *self).then_some(Subsystem::Volume(name, id))
    }

    /// The id of the host that it names.
    pub fn client(&self) -> ClientId {
        ClientId(host::digest(&format!("nvme host {self}")))
    }

    /// Its text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether it is what nvme-cli makes up on every machine that has no UUID, as a VM often has none.
    pub fn is_nobodys(&self) -> bool {
        *self == Self::of_host([0; 16])
    }

    /// The usual name of the host with this id.
    pub(crate) fn of_host(id: [u8; 16]) -> Self {
        Self(format!("nqn.2014-08.org.nvmexpress:uuid:{}", uuid::Uuid::from_bytes(id)).into())
    }

    /// The name in a field that is padded with zeros.
    pub(crate) fn from_field(field: &[u8]) -> Option<Self> {
        str::from_utf8(field.split(|&byte| byte == 0).next()?).ok()?.parse().ok()
    }
}

impl FromStr for Nqn {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_unfit = |sign: char| sign.is_control() || sign.is_whitespace();
        if text.starts_with("nqn.") && text.len() <= MAX_BYTES && !text.contains(is_unfit) {
            return Ok(Self(text.into()));
        }
        Err("an NQN starts with `nqn.`, and has at most 223 bytes and no spaces; copy it from the \
             host's /etc/nvme/hostnqn")
    }
}

impl fmt::Display for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_has_one_name_that_any_host_can_pass_on() {
        let id = VolumeId([0xAB; 16]);
        for (name, spelling) in [("", "default"), ("vms/a:b@c", "vms/a:b@c"), ("é, x", "___x")] {
            let nqn = Nqn::of_volume(name, id).unwrap();
            assert_eq!(nqn.as_str(), format!("nqn.2027-01.zcstore:{spelling}:{}", "ab".repeat(16)));
            assert_eq!(nqn.subsystem(), Some(Subsystem::Volume(spelling, id)));
            let other_case: Nqn = nqn.as_str().replace("abab", "ABAB").parse().unwrap();
            assert_eq!(other_case.subsystem(), None);
        }
        assert!(Nqn::of_volume(&"a".repeat(170), id).is_some());
        assert!(Nqn::of_volume(&"a".repeat(171), id).is_none());
    }
}
