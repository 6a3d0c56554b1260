//! `--metrics-port`.

use std::fmt::Display;
use std::sync::Arc;

use anyhow::Context;
use clap::Args;
use zcstore_metrics::{Page, Registry};
use zcstore_os::{listen_at_each, outwait_predecessor};
use zcstore_protocol::control::Role;

/// Where a server shows its metrics.
#[derive(Args, Debug)]
pub struct MetricsFlags {
    /// Serve Prometheus metrics at /metrics on this TCP port; 0 picks a free port
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,

    /// The address or host name on which to serve the metrics
    #[arg(long, value_name = "HOST", default_value = "127.0.0.1", requires = "metrics_port")]
    metrics_address: String,
}

impl MetricsFlags {
    /// Starts serving, if that was asked for.
    pub fn serve(&self, role: Role) -> anyhow::Result<Option<Registry>> {
        let registry = Registry::timed();
        self.serve_page(Arc::new(Page(registry.clone(), role)))?;
        Ok(self.metrics_port.map(|_| registry))
    }

    /// The same for any page in Prometheus's format.
    pub fn serve_page(&self, page: Arc<dyn Display + Send + Sync>) -> anyhow::Result<()> {
        let Some(port) = self.metrics_port else { return Ok(()) };
        let host = self.metrics_address.trim_matches(['[', ']']);
        let listeners = outwait_predecessor(|| listen_at_each((host, port))).with_context(|| {
            format!("cannot serve metrics on {host}, port {port}; choose another --metrics-port or --metrics-address")
        })?;
        for listener in listeners {
            log::info!("metrics at http://{}/metrics", listener.local_addr()?);
            zcstore_metrics::serve(listener, page.clone())?;
        }
        Ok(())
    }
}
