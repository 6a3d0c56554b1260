//! `--metrics-port`.

use std::net::TcpListener;

use anyhow::Context;
use clap::Args;
use zcstore_metrics::Registry;
use zcstore_os::outwait_predecessor;
use zcstore_protocol::control::Role;

/// Where a server shows its metrics.
#[derive(Args, Debug)]
pub struct MetricsFlags {
    /// Serve Prometheus metrics on this port; 0 picks a free one
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,

    /// The address or host name to serve them on
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1", requires = "metrics_port")]
    metrics_address: String,
}

impl MetricsFlags {
    /// Starts serving, if that was asked for.
    pub fn serve(&self, role: Role) -> anyhow::Result<Option<Registry>> {
        let Some(port) = self.metrics_port else { return Ok(None) };
        let host = self.metrics_address.trim_matches(['[', ']']);
        let listener = outwait_predecessor(|| TcpListener::bind((host, port))).with_context(|| {
            format!("cannot serve metrics on {host}, port {port}; choose another --metrics-port or --metrics-address")
        })?;
        log::info!("metrics at http://{}/metrics", listener.local_addr()?);
        let registry = Registry::timed();
        zcstore_metrics::serve(listener, registry.clone(), role)?;
        Ok(Some(registry))
    }
}
