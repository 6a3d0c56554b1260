//! A connection's first call, and what the three roles agree on in it.

use std::sync::Arc;

use zcstore_protocol::Geometry;
use zcstore_protocol::control::channel::{Answer, Call};
use zcstore_protocol::control::{Admission, Features, Lineage, Role, Transport};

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
    /// Those that all three roles have, and the relay's own.
    pub features: Features,
    pub relay_features: Features,
    pub has_lasting_claim: bool,
}

impl Connection {
    /// Opens the volume.
    pub(crate) async fn negotiate(
        control: Arc<Control>,
        options: &Options,
        open: Call,
    ) -> Result<Self, Error> {
        let (capacity, slot) =
            control.when_free(|channel| Ok((channel.capacity(), channel.open(&open)?))).await?;
        let Answer::Opened {
            geometry,
            transport,
            lineage,
            relay_features,
            admission,
            features,
            has_lasting_claim,
        } = control.answer(slot).await?
        else {
            unreachable!("the channel has checked that the answer fits the call");
        };
        relay_features
            .require(Features::REQUIRED, Role::Relay)
            .map_err(|fault| Error::ended(&fault))?;
        let negotiated = Negotiated {
            geometry,
            transport,
            lineage,
            admission,
            features,
            relay_features,
            has_lasting_claim,
        };
        Ok(Self { control, negotiated, capacity, options: options.clone() })
    }

    /// Has a lasting claim end with this connection.
    pub(crate) async fn release_claim(&self) -> Result<(), Error> {
        if self.negotiated.has_lasting_claim {
            self.control.call(|channel| channel.release()).await?;
        }
        Ok(())
    }
}
