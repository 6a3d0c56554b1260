//! A connection's first call, and what the three roles agree on in it.

use std::sync::Arc;

use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{
    Access, Admission, Client, Features, Host, Lineage, Role, Text, Transport,
};
use zcstore_protocol::{Geometry, limits};

use super::Connection;
use crate::control::Control;
use crate::{Error, Options};

/// What the answer to `Open` said.
#[derive(Clone, Copy, Debug)]
pub struct Negotiated {
    pub geometry: Geometry,
    pub transport: Transport,
    pub lineage: Lineage,
    pub admission: Admission,
}

impl Connection {
    /// Opens the volume.
    pub(crate) async fn negotiate(
        control: Arc<Control>,
        options: &Options,
        access: Access,
        client: Client,
    ) -> Result<Self, Error> {
        let io_timeout = limits::io_timeout(options.io_timeout).map_err(Error::invalid)?;
        let volume = Text::of(options.volume.as_deref().unwrap_or_default());
        let (features, host) = (Features::OURS, Host::default());
        let open = Call::Open { features, volume, io_timeout, access, client, host };
        let (capacity, slot) =
            control.when_free(|channel| Ok((channel.capacity(), channel.open(&open)?))).await?;
        let Answer::Opened { geometry, transport, lineage, relay_features, admission, .. } =
            control.answer(slot).await?
        else {
            unreachable!("the channel has checked that the answer fits the call");
        };
        relay_features
            .require(Features::REQUIRED, Role::Relay)
            .map_err(|fault| Error::ended(&fault))?;
        let negotiated = Negotiated { geometry, transport, lineage, admission };
        Ok(Self { control, negotiated, capacity, options: options.clone() })
    }
}
