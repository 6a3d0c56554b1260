//! What a connection asks of its volume.

use zcstore_protocol::control::{Client, ClientId};

/// What a connection that may write asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Shared,
    Exclusive(ClientId),
}

/// A connection that wants a volume.
#[derive(Clone, Debug)]
pub struct ClaimRequest {
    pub writer: Option<Writer>,
    /// Only a peer that has the feature gives one.
    pub client: Option<Client>,
    /// Its tenant, relay, process and time of arrival, for refusals.
    pub description: String,
}
