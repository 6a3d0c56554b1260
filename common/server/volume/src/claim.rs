//! A volume's claim, and the line of text that it is stored as. `docs/fencing.md` has the format.

use std::fmt;

use zcstore_protocol::control::{BootId, ClientId, Epoch, Generation, Ticket, VolumeId};

use crate::words::Words;

const VERSION_1: &str = "zcstore-claim-1";
const VERSION: &str = "zcstore-claim-2";
/// The most of a tenant's or a host's name that is stored. The usual NQN is just that long.
const NAME_BYTES: usize = 68;

/// Who has the right to write a volume, or had it last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimRecord {
    /// A copy of the volume has a copy of the record, and must inherit nothing from it.
    pub volume: VolumeId,
    /// The holder's.
    pub generation: Generation,
    /// The latest generation that began with a take-over.
    pub taken_over: Generation,
    /// The last client to lose the claim, and its last epoch. Its attempts may still be on their way.
    pub former: (ClientId, Epoch),
    /// The writer.
    pub holder: Holder,
}

/// Who may write in one generation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    /// An operator has released the claim.
    Nobody,
    /// Any number of writers without a claim. The count rises when one finds no other connected.
    Shared(u64),
    /// One client.
    Client(Claimant),
}

/// The client that has claimed a volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claimant {
    /// Its id.
    pub id: ClientId,
    /// That of its latest connection.
    pub epoch: Epoch,
    /// The same.
    pub boot: BootId,
    /// Whether the claim lasts.
    pub tenure: Tenure,
    /// When it connected or went away, in seconds since 1970.
    pub since: u64,
    /// For messages.
    pub tenant: String,
    /// The same.
    pub host: String,
    /// Its part in a hand-over.
    pub hand_over: Option<HandOver>,
    /// It is an NVMe host, whose claim lasts only while it has a [path](crate::HostPath).
    pub is_nvme: bool,
}

/// How far a claim has come on its way from one client to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandOver {
    /// The client writes no more, and whoever presents the ticket may have the claim.
    Offered(Ticket),
    /// The client has presented the ticket, and may do so again if it has not had the answer.
    Accepted(Ticket),
}

/// Whether a claim keeps others out while its client has no connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tenure {
    /// It does not.
    #[default]
    Transient,
    /// It does, and the client was connected when this was recorded.
    Connected,
    /// It does, and the client was away.
    Away,
}

const TENURES: [(Tenure, &str); 3] =
    [(Tenure::Transient, "transient"), (Tenure::Connected, "connected"), (Tenure::Away, "away")];

/// What a volume's store holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum StoredClaim {
    /// Nothing, or another volume's record.
    #[default]
    None,
    /// A claim.
    Some(ClaimRecord),
    /// Something that is damaged, of a later release, or cannot be read.
    Unreadable,
}

impl Claimant {
    /// The ticket for which the claim is on offer, if it is.
    pub fn offer(&self) -> Option<Ticket> {
        if let Some(HandOver::Offered(ticket)) = self.hand_over { Some(ticket) } else { None }
    }

    /// When it was last connected, given the latest time at which it could have been unnoticed.
    pub fn away_since(&self, maybe_used_at: u64) -> u64 {
        if self.tenure == Tenure::Connected { self.since.max(maybe_used_at) } else { self.since }
    }
}

impl ClaimRecord {
    /// No record's line is longer.
    pub const MAX_BYTES: usize = 456;

    /// The client that it names, if it names one.
    pub fn claimant(&self) -> Option<&Claimant> {
        if let Holder::Client(claimant) = &self.holder { Some(claimant) } else { None }
    }
}

impl StoredClaim {
    /// The claim, if there is one that can be read.
    pub fn record(&self) -> Option<&ClaimRecord> {
        if let Self::Some(record) = self { Some(record) } else { None }
    }

    /// What the `bytes` that are stored with `volume` stand for.
    pub fn parse(bytes: &[u8], volume: VolumeId) -> Self {
        let record = Words::of(bytes).and_then(|mut words| {
            let record = match words.next()? {
                VERSION => parse_version_2(&mut words),
                VERSION_1 => parse_version_1(&mut words, volume),
                _ => None,
            };
            record.filter(|_| words.next().is_none())
        });
        match record {
            Some(record) if record.volume == volume => Self::Some(record),
            Some(_) => Self::None,
            None => Self::Unreadable,
        }
    }
}

fn parse_version_2(words: &mut Words<'_>) -> Option<ClaimRecord> {
    Some(ClaimRecord {
        volume: VolumeId(words.id()?),
        generation: Generation(words.number()?),
        taken_over: Generation(words.number()?),
        former: (ClientId(words.id()?), Epoch(words.number()?)),
        holder: match words.next()? {
            "nobody" => Holder::Nobody,
            "shared" => Holder::Shared(words.next().map_or(Ok(0), str::parse).ok()?),
            "client" => Holder::Client(Claimant {
                id: ClientId(words.id()?),
                epoch: Epoch(words.number()?),
                boot: BootId(words.id()?),
                tenure: words.next().and_then(|word| TENURES.iter().find(|row| row.1 == word))?.0,
                since: words.number()?,
                tenant: words.next()?.strip_prefix("tenant=")?.into(),
                host: words.next()?.strip_prefix("host=")?.into(),
                is_nvme: words.clone().next() == Some("nvme"),
                hand_over: match words.next() {
                    None | Some("nvme") => None,
                    Some("offered") => Some(HandOver::Offered(Ticket(words.number()?))),
                    Some("accepted") => Some(HandOver::Accepted(Ticket(words.number()?))),
                    Some(_) => return None,
                },
            }),
            _ => return None,
        },
    })
}

/// Its count of take-overs is what its writers resume with, and so becomes the generation. It
/// cannot say whether the claim is still held.
fn parse_version_1(words: &mut Words<'_>, volume: VolumeId) -> Option<ClaimRecord> {
    let (kind, generation) = (words.next()?, Generation(words.number()?));
    let holder = match kind {
        "shared" => Holder::Shared(0),
        "client" => Holder::Client(Claimant {
            id: ClientId(words.id()?),
            epoch: Epoch(words.number()?),
            ..Claimant::default()
        }),
        _ => return None,
    };
    let former = match words.next() {
        None => Default::default(),
        Some("replaced") => (ClientId(words.id()?), Epoch::default()),
        Some(_) => return None,
    };
    Some(ClaimRecord { volume, generation, taken_over: generation, former, holder })
}

impl fmt::Display for ClaimRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { volume, generation, taken_over, former, holder } = self;
        write!(f, "{VERSION} {} {} {}", hex::encode(volume.0), generation.0, taken_over.0)?;
        write!(f, " {} {} ", hex::encode(former.0.0), former.1.0)?;
        match holder {
            Holder::Nobody => writeln!(f, "nobody"),
            Holder::Shared(count) => writeln!(f, "shared {count}"),
            Holder::Client(Claimant {
                id,
                epoch,
                boot,
                tenure,
                since,
                tenant,
                host,
                hand_over,
                is_nvme,
            }) => {
                let (id, boot, tenure) =
                    (hex::encode(id.0), hex::encode(boot.0), TENURES[*tenure as usize].1);
                let (tenant, host) = (as_word(tenant), as_word(host));
                write!(
                    f,
                    "client {id} {} {boot} {tenure} {since} tenant={tenant} host={host}",
                    epoch.0
                )?;
                match hand_over {
                    None => writeln!(f, "{}", if *is_nvme { " nvme" } else { "" }),
                    Some(HandOver::Offered(ticket)) => writeln!(f, " offered {}", ticket.0),
                    Some(HandOver::Accepted(ticket)) => writeln!(f, " accepted {}", ticket.0),
                }
            }
        }
    }
}

/// A client chooses its host's name, which must stay one short word.
fn as_word(name: &str) -> String {
    name.chars().take(NAME_BYTES).map(|c| if c.is_ascii_graphic() { c } else { '?' }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const VOLUME: VolumeId = VolumeId([0x11; 16]);
    const CLIENT: ClientId = ClientId([0xAB; 16]);

    fn record(holder: Holder) -> ClaimRecord {
        let (generation, former) = (Generation(23), Default::default());
        ClaimRecord { volume: VOLUME, generation, taken_over: generation, former, holder }
    }

    #[track_caller]
    fn assert_reads_only_whole(line: &str, record: ClaimRecord) {
        assert_eq!(StoredClaim::parse(line.as_bytes(), VOLUME), StoredClaim::Some(record));
        for cut in 0..line.len() {
            assert_eq!(
                StoredClaim::parse(&line.as_bytes()[..cut], VOLUME),
                StoredClaim::Unreadable
            );
        }
    }

    #[test]
    fn the_format_is_the_documented_one_and_a_copy_inherits_nothing() {
        let [volume, client, boot, nobody] = ["11", "ab", "cd", "00"].map(|byte| byte.repeat(16));
        let claimant = Claimant {
            id: CLIENT,
            epoch: Epoch(17),
            boot: BootId([0xCD; 16]),
            tenure: Tenure::Away,
            since: 99,
            tenant: "db".into(),
            host: "h1".into(),
            hand_over: None,
            is_nvme: false,
        };
        let with = |hand_over| Holder::Client(Claimant { hand_over, ..claimant.clone() });
        let end = format!("client {client} 17 {boot} away 99 tenant=db host=h1");
        for (holder, end) in [
            (Holder::Nobody, "nobody".into()),
            (Holder::Shared(5), "shared 5".into()),
            (with(None), end.clone()),
            (Holder::Client(Claimant { is_nvme: true, ..claimant.clone() }), format!("{end} nvme")),
            (with(Some(HandOver::Offered(Ticket(7)))), format!("{end} offered 7")),
            (with(Some(HandOver::Accepted(Ticket(7)))), format!("{end} accepted 7")),
        ] {
            let line = format!("zcstore-claim-2 {volume} 23 23 {nobody} 0 {end}\n");
            assert_eq!(record(holder.clone()).to_string(), line);
            assert_reads_only_whole(&line, record(holder));
            assert_eq!(StoredClaim::parse(line.as_bytes(), VolumeId([2; 16])), StoredClaim::None);
        }
        assert_eq!(
            StoredClaim::parse(b"zcstore-claim-3 shared 0\n", VOLUME),
            StoredClaim::Unreadable
        );
    }

    #[test]
    fn version_1_is_read_as_a_claim_that_does_not_last() {
        let client = "ab".repeat(16);
        let claimant = Claimant { id: CLIENT, epoch: Epoch(17), ..Claimant::default() };
        assert_eq!(claimant.tenure, Tenure::Transient);
        assert_reads_only_whole("zcstore-claim-1 shared 23\n", record(Holder::Shared(0)));
        assert_reads_only_whole(
            &format!("zcstore-claim-1 client 23 {client} 17\n"),
            record(Holder::Client(claimant)),
        );
        assert_reads_only_whole(
            &format!("zcstore-claim-1 shared 23 replaced {client}\n"),
            ClaimRecord { former: (CLIENT, Epoch(0)), ..record(Holder::Shared(0)) },
        );
    }

    #[test]
    fn no_name_breaks_a_record_or_outgrows_its_room() {
        let (name, most) = ("é \n".repeat(300), u64::MAX);
        let claimant = Claimant {
            epoch: Epoch(most),
            since: most,
            tenant: name.clone(),
            host: name,
            hand_over: Some(HandOver::Accepted(Ticket(most))),
            ..Claimant::default()
        };
        let line = ClaimRecord {
            generation: Generation(most),
            taken_over: Generation(most),
            former: (CLIENT, Epoch(most)),
            ..record(Holder::Client(claimant))
        }
        .to_string();
        assert!(line.len() <= ClaimRecord::MAX_BYTES);
        assert!(StoredClaim::parse(line.as_bytes(), VOLUME).record().is_some());
    }
}
