//! Choosing the kind of channel, and waiting for the relay to appear on it.

use std::time::{Duration, Instant};

use zcstore_os::UserId;
use zcstore_protocol::control::Role;
use zcstore_transport::shm::{ChannelName, SocketChannel};
use zcstore_transport::{self as transport, InitiatorChannel};

use crate::{Error, Options};

/// How often to look for a relay that is not there yet.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// One attempt, which may take as long as it is given. `None` if there is no relay yet.
type Attempt = Box<dyn Fn(Duration) -> transport::Result<Option<Box<dyn InitiatorChannel>>>>;

pub fn dial(options: &Options) -> Result<Box<dyn InitiatorChannel>, Error> {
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
    fallback.iter().for_each(|line| log::info!("{line}"));
    let attempt = attempt.unwrap_or_else(|| by_socket(name.clone(), relay_user));

    let (start, timeout) = (Instant::now(), options.control_timeout);
    let mut announced = false;
    loop {
        let channel = attempt(timeout.saturating_sub(start.elapsed()));
        let blame =
            |error: transport::Error| Error::ended(&error.blame(Role::Initiator, Role::Relay));
        if let Some(channel) = channel.map_err(blame)? {
            return Ok(channel);
        }
        if start.elapsed() >= timeout {
            return Err(Error::NoRelay { channel: name.to_string(), waited: timeout, fallback });
        }
        if !std::mem::replace(&mut announced, true) {
            log::info!("waiting up to {timeout:?} for a relay on channel '{name}'");
        }
        std::thread::sleep(RETRY_INTERVAL);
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
    let device = sdk::Device::open(device, sdk::Job::Client).map_err(|error| error.to_string())?;
    let name = name.to_string();
    Ok(Box::new(move |timeout| {
        Ok(ComchChannel::connect(&device, &name, timeout)?.map(|channel| Box::new(channel) as _))
    }))
}

#[cfg(not(feature = "doca"))]
fn by_comch(_: &str, _: &ChannelName) -> Result<Attempt, String> {
    Err("DOCA Comch is not built in".into())
}
