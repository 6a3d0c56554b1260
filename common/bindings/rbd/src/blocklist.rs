//! Ceph's blocklist: the addresses whose requests every OSD refuses.

use std::collections::HashMap;

use serde_json::json;

use crate::client::Client;
use crate::error::Error;

/// Ten years. A holder can be frozen for any time, and then still has writes queued.
const FOR_GOOD_SECONDS: u32 = 315_360_000;
/// An entry with this many years to go was made for good.
const FOR_GOOD_YEARS: u32 = 5;

/// The blocklist at one moment.
pub struct Blocklist {
    /// When each address's entry lapses.
    entries: HashMap<String, String>,
    /// By the cluster's clock, which is the one that ends entries.
    year: u32,
}

impl Blocklist {
    /// Whether the address has an entry, however short.
    pub fn contains(&self, address: &str) -> bool {
        self.entries.contains_key(address)
    }

    /// Whether the address has an entry that outlasts any freeze.
    pub fn is_for_good(&self, address: &str) -> bool {
        let year = self.entries.get(address).and_then(|until| year_of(until));
        year.is_some_and(|year| year >= self.year.saturating_add(FOR_GOOD_YEARS))
    }
}

impl Client {
    /// Reads it from a monitor.
    pub fn blocklist(&self) -> Result<Blocklist, Error> {
        const ACTION: &str = "show its blocklist";
        let map = self.command(&json!({ "prefix": "osd dump", "format": "json" }), ACTION)?;
        let year = map["modified"].as_str().and_then(year_of);
        let (entries, year) =
            map["blocklist"].as_object().zip(year).ok_or(Error::garbled(ACTION))?;
        let entries = entries.iter().map(|(address, until)| {
            (bare_address(address).into(), until.as_str().unwrap_or_default().into())
        });
        Ok(Blocklist { entries: entries.collect(), year })
    }

    /// Gives the address an entry for good, unless it has an entry already. Ceph 16 then reports
    /// success, and keeps that entry's expiry.
    pub fn add_to_blocklist(&self, address: &str) -> Result<(), Error> {
        let command = json!({
            "prefix": "osd blocklist",
            "blocklistop": "add",
            "addr": address,
            "expire": f64::from(FOR_GOOD_SECONDS),
        });
        self.command(&command, "blocklist an earlier holder of the image").map(drop)
    }

    /// Succeeds only once the address is known to have an entry for good.
    ///
    /// A shorter entry has to be removed first, which `profile rbd` does not allow. The address is
    /// then free for a moment, so call this only before anything newer has been written.
    pub fn blocklist_for_good(&self, address: &str) -> Result<(), Error> {
        self.add_to_blocklist(address)?;
        let mut blocklist = self.blocklist()?;
        if !blocklist.is_for_good(address) {
            let command =
                json!({ "prefix": "osd blocklist", "blocklistop": "rm", "addr": address });
            match self.command(&command, "remove a blocklist entry") {
                Err(Error::NotAllowed { .. }) => {}
                removed => {
                    removed?;
                    self.add_to_blocklist(address)?;
                    blocklist = self.blocklist()?;
                }
            }
        }
        if blocklist.is_for_good(address) {
            return Ok(());
        }
        let until = blocklist.entries.remove(address).unwrap_or("now".into());
        Err(Error::EntryLapses { address: address.into(), until, seconds: FOR_GOOD_SECONDS })
    }

    /// Every address that the cluster knows this client by.
    pub fn addresses(&self) -> Result<Vec<String>, Error> {
        Ok(split_addresses(&self.address_vector()?))
    }
}

/// Ceph writes a time as in `2031-01-02T12:20:33.352310+0000`.
fn year_of(time: &str) -> Option<u32> {
    time.split_once('-')?.0.parse().ok()
}

/// An address without its protocol. Ceph shows that only in some places, and an entry covers them all.
pub(crate) fn bare_address(address: &str) -> &str {
    let mut bare = ["v1:", "v2:", "any:"].into_iter().filter_map(|kind| address.strip_prefix(kind));
    bare.next().unwrap_or(address)
}

/// Several addresses are in brackets, and so is the start of one for IPv6.
fn split_addresses(vector: &str) -> Vec<String> {
    let list = vector.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(vector);
    let mut addresses: Vec<String> = list.split(',').map(|one| bare_address(one).into()).collect();
    addresses.dedup();
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_of_a_login_is_found() {
        for (vector, addresses) in [
            ("192.0.2.1:0/7", &["192.0.2.1:0/7"][..]),
            ("v1:192.0.2.1:0/7", &["192.0.2.1:0/7"]),
            ("[2001:db8::1]:0/7", &["[2001:db8::1]:0/7"]),
            ("[v2:192.0.2.1:0/7,v1:192.0.2.1:0/7]", &["192.0.2.1:0/7"]),
            ("[v2:[2001:db8::1]:0/7,v2:192.0.2.1:0/7]", &["[2001:db8::1]:0/7", "192.0.2.1:0/7"]),
        ] {
            assert_eq!(split_addresses(vector), addresses);
        }
    }

    #[test]
    fn an_hour_that_crosses_new_year_is_not_for_good() {
        let entries =
            [("hour", "2031-01-01T00:30:00"), ("decade", "2040-12-29T23:30:00"), ("odd", "")];
        let entries = entries.map(|(address, until)| (address.into(), until.into())).into();
        let blocklist = Blocklist { entries, year: 2030 };
        let verdicts = ["hour", "decade", "odd", "none"].map(|name| blocklist.is_for_good(name));
        assert_eq!(verdicts, [false, true, false, false]);
    }
}
