//! An administrator's end of the socket.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;
use zcstore_cli::Usage;

use crate::Request;
use crate::messages::{Reply, receive, send};

/// Has the server at `path` carry out a request, and returns its result.
pub fn call<T: DeserializeOwned>(
    path: &Path,
    request: &Request,
    timeout: Duration,
) -> anyhow::Result<T> {
    let name = path.display();
    let socket = UnixStream::connect(path).map_err(|error| {
        let fix = match error.kind() {
            ErrorKind::PermissionDenied => "only the server's user and root can use it",
            _ => "give the --admin-socket of a running target or relay",
        };
        anyhow!("cannot reach {name}: {error}; {fix}")
    })?;
    socket.set_read_timeout(Some(timeout))?;
    // A server that turns us away says why, whether or not it has read the request.
    let _ = send(&socket, request);
    match receive(&socket, u64::MAX) {
        Ok(Reply::Result(result)) => Ok(result),
        Ok(Reply::Mistake(what)) => bail!(Usage::new(what)),
        Ok(Reply::Error(what)) => bail!(what),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!(
                "{name} has not answered within {timeout:?}, and may still carry the command out; see the server's log"
            )
        }
        Err(error) => {
            Err(error).with_context(|| format!("no admin socket's answer came from {name}"))
        }
    }
}
