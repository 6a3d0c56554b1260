//! Whom each end of a software channel deals with.

use zcstore_os::{Credentials, GroupId, UserId};

use crate::{Error, Result};

/// Who may open a channel, besides the relay's own user and root.
#[derive(Clone, Copy, Debug, Default)]
pub struct AllowedPeers {
    /// This user.
    pub user: Option<UserId>,
    /// The members of this group.
    pub group: Option<GroupId>,
}

impl AllowedPeers {
    pub(super) fn check(self, peer: &Credentials) -> Result<()> {
        let is_member = self.group.is_some_and(|group| peer.groups.contains(&group));
        if [UserId::ours(), UserId::ROOT].contains(&peer.user)
            || self.user == Some(peer.user)
            || is_member
        {
            return Ok(());
        }
        let user = self.user.map(|user| format!(", {user}")).unwrap_or_default();
        let (group, fix) = match self.group {
            Some(group) => (format!(", {group}"), "join that group and log in again"),
            None => (
                String::new(),
                "the relay can admit others with --channel-group, or a --tenant's user or group",
            ),
        };
        Err(Error::Denied(format!(
            "runs as {}, and this channel admits only {}{user}{group} and root; {fix}",
            peer.user,
            UserId::ours()
        )))
    }
}

/// Anyone can take a free channel name, so an initiator checks its relay before it lends anything.
pub fn check_relay(relay: UserId, also_trusted: Option<UserId>) -> Result<()> {
    if also_trusted == Some(relay) || relay.is_trusted() {
        return Ok(());
    }
    Err(Error::Denied(format!(
        "runs as {relay}, and memory is lent only to this user, root and '{}'; if you \
         trust it with your data, give --relay-user {}",
        UserId::SERVICE_NAME,
        relay.0
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRANGER: UserId = UserId(4_000_001);

    #[test]
    fn a_channel_admits_its_guests_and_nobody_else() {
        let admits = |allowed: AllowedPeers, user| {
            allowed
                .check(&Credentials { user, groups: vec![GroupId(7), GroupId(8)], process: 1 })
                .is_ok()
        };
        let group = |id| AllowedPeers { user: None, group: Some(GroupId(id)) };
        assert!(admits(AllowedPeers::default(), UserId::ours()) && admits(group(9), UserId::ROOT));
        assert!(admits(group(8), STRANGER));
        assert!(admits(AllowedPeers { user: Some(STRANGER), group: None }, STRANGER));
        assert!(!admits(AllowedPeers::default(), STRANGER) && !admits(group(9), STRANGER));
    }

    #[test]
    fn a_strangers_relay_is_trusted_only_by_name() {
        assert!(check_relay(STRANGER, None).is_err());
        assert!(check_relay(STRANGER, Some(UserId(5))).is_err());
        assert!(check_relay(STRANGER, Some(STRANGER)).is_ok());
    }
}
