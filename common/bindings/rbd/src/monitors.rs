//! Whether a client is cut off from its cluster.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::sync::PoisonError;
use std::time::Duration;

use serde_json::json;
use zcstore_os::spawn_thread;

use crate::client::Client;
use crate::error::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);

impl Client {
    /// Fails unless this client's monitor, or else most of the monitors, answer within a few seconds.
    /// It knows of the monitors that the cluster had at its last answer.
    ///
    /// One silent monitor proves nothing. A client stays with it for a while, and the others answer no
    /// command until they have held an election. They still greet whoever connects.
    pub fn ping(&self) -> Result<(), Error> {
        let map =
            self.command(&json!({ "prefix": "mon dump", "format": "json" }), "list its monitors");
        let mut monitors = self.monitors.lock().unwrap_or_else(PoisonError::into_inner);
        match map {
            Ok(map) => {
                let listed = map["mons"].as_array().into_iter().flatten();
                let addresses =
                    listed.map(|monitor| &monitor["public_addrs"]["addrvec"][0]["addr"]);
                *monitors =
                    addresses.filter_map(|address| address.as_str()?.parse().ok()).collect();
                Ok(())
            }
            Err(error) if error.is(io::ErrorKind::TimedOut) && !do_most_greet(&monitors) => {
                Err(Error::NoMonitor(self.setting(c"mon_host")))
            }
            Err(_) => Ok(()),
        }
    }
}

fn do_most_greet(monitors: &[SocketAddr]) -> bool {
    let ask = |&monitor| spawn_thread("rbd-greeting", move || greet(&monitor));
    let asked: Vec<_> = monitors.iter().flat_map(ask).collect();
    let greetings = asked.into_iter().flat_map(|thread| thread.join()).flatten();
    greetings.filter(|greeting| greeting == b"ceph").count() > monitors.len() / 2
}

/// The kernel accepts a connection even for a frozen monitor, so only its first word counts.
fn greet(monitor: &SocketAddr) -> io::Result<[u8; 4]> {
    let (mut stream, mut word) = (TcpStream::connect_timeout(monitor, CONNECT_TIMEOUT)?, [0; 4]);
    stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
    stream.read_exact(&mut word)?;
    Ok(word)
}
