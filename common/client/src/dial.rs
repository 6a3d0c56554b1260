//! Choosing the kind of channel, and waiting for the relay to appear on it.

use std::sync::Arc;
use std::time::Duration;

use zcstore_os::UserId;
use zcstore_protocol::control::Role;
use zcstore_relay::PrivateRelay;
use zcstore_transport::shm::{ChannelName, SocketChannel};
use zcstore_transport::{self as transport, InitiatorChannel};

use crate::{Error, Options};

/// How often to look for a relay that is not there yet.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// One attempt, which may take as long as it is given. `None` if there is no relay yet.
pub type Attempt =
    Box<dyn FnMut(Duration) -> transport::Result<Option<Box<dyn InitiatorChannel>>> + Send>;

/// Opens channels to one relay.
pub struct Dialer {
    channel: String,
    /// Why the software channel is used, if a device was named.
    fallback: Option<String>,
    attempt: Attempt,
    has_announced: bool,
}

impl Dialer {
    pub fn new(options: &Options) -> Result<Self, Error> {
        Self::sharing(options, &mut None)
    }

    /// The same. A direct client's dialers that are given the same `relay` share their links.
    pub fn sharing(
        options: &Options,
        relay: &mut Option<Arc<PrivateRelay>>,
    ) -> Result<Self, Error> {
        if let Some(direct) = &options.direct {
            options.check_direct()?;
            let relay = match relay {
                Some(relay) => relay.clone(),
                None => relay.insert(direct.start_relay(options.control_timeout)?.into()).clone(),
            };
            return Ok(Self::with(options, Box::new(move |_| relay.connect().map(Some))));
        }
        let name: ChannelName = options.channel.parse().map_err(Error::Invalid)?;
        let relay_user =
            options.relay_user.as_deref().map(str::parse).transpose().map_err(Error::Invalid)?;
        let mut fallback = None;
        let attempt = options.device.as_deref().and_then(|device| {
            let explain = |why| {
                fallback = Some(format!("{why}, so device {device} selects the software channel"))
            };
            by_comch(device, &name).map_err(explain).ok()
        });
        if let Some(line) = &fallback {
            log::info!("{line}");
        }
        let attempt = attempt.unwrap_or_else(|| by_socket(name, relay_user));
        Ok(Self { fallback, ..Self::with(options, attempt) })
    }

    pub fn with(options: &Options, attempt: Attempt) -> Self {
        Self { channel: options.channel.clone(), fallback: None, attempt, has_announced: false }
    }

    /// One that has only this channel.
    pub fn once(options: &Options, channel: Box<dyn InitiatorChannel>) -> Self {
        let mut channel = Some(channel);
        Self::with(options, Box::new(move |_| Ok(channel.take())))
    }

    /// Tries once, having `waited` of `timeout` already. It fails with [`Error::NoRelay`] if there
    /// is no relay yet.
    pub fn dial(
        &mut self,
        waited: Duration,
        timeout: Duration,
    ) -> Result<Box<dyn InitiatorChannel>, Error> {
        let blame =
            |error: transport::Error| Error::ended(&error.blame(Role::Initiator, Role::Relay));
        let found = (self.attempt)(timeout.saturating_sub(waited)).map_err(blame)?;
        if !std::mem::replace(&mut self.has_announced, true) && found.is_none() {
            log::info!("waiting up to {timeout:?} for a relay on channel '{}'", self.channel);
        }
        found.ok_or_else(|| Error::NoRelay {
            channel: self.channel.clone(),
            waited: timeout,
            fallback: self.fallback.clone(),
        })
    }
}

fn by_socket(name: ChannelName, relay_user: Option<UserId>) -> Attempt {
    Box::new(move |_| {
        Ok(SocketChannel::connect_trusting(&name, relay_user)?
            .map(|channel| Box::new(channel) as _))
    })
}

#[cfg(feature = "doca")]
fn by_comch(device: &str, name: &ChannelName) -> Result<Attempt, String> {
    use transport::doca::{ComchChannel, sdk};
    let device =
        sdk::Device::open(device, sdk::DeviceRole::Client).map_err(|error| error.to_string())?;
    let name = name.to_string();
    Ok(Box::new(move |timeout| {
        Ok(ComchChannel::connect(&device, &name, timeout)?.map(|channel| Box::new(channel) as _))
    }))
}

#[cfg(not(feature = "doca"))]
fn by_comch(_: &str, _: &ChannelName) -> Result<Attempt, String> {
    Err("DOCA Comch is not built in".into())
}
