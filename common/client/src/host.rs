//! How this machine and a new client of it are described to a target.

use zcstore_os::host;
use zcstore_protocol::control::{BootId, ClientId, Host, Text};

use crate::Error;

pub fn this_host() -> Host {
    let name = Text::of(rustix::system::uname().nodename().to_string_lossy());
    Host { name, boot: BootId(host::digest(&host::boot().unwrap_or_default())), keeps_id: false }
}

pub fn new_client_id() -> Result<ClientId, Error> {
    host::random().map(ClientId).map_err(Error::resources)
}
