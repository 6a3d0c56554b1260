//! Prometheus's text format.

use std::fmt::{self, Display, Formatter};
use std::time::Instant;

use zcstore_protocol::Operation;
use zcstore_protocol::control::Role;
use zcstore_protocol::control::pool::Space;

use crate::events::{self, VolumeHealth};
use crate::meter::{BOUNDS_US, ByOperation};
use crate::{Events, Meter, Registry};

/// A metric's name, type and help, and how to read it.
type Family<T> = (&'static str, &'static str, &'static str, fn(&T) -> f64);

const BY_OPERATION: [Family<ByOperation>; 3] = [
    ("operations_total", "counter", "Requests that succeeded.", |it| it.succeeded.get() as f64),
    ("bytes_total", "counter", "Their bytes.", |it| it.bytes.get() as f64),
    ("errors_total", "counter", "Requests that failed.", |it| it.failed.get() as f64),
];

const GAUGES: [Family<Meter>; 2] = [
    ("connections", "gauge", "Open connections.", |it| it.connections.get() as f64),
    ("queue_depth", "gauge", "Requests taken and not yet answered.", |it| {
        it.in_flight.get() as f64
    }),
];

const TARGET_ONLY: [Family<Meter>; 6] = [
    ("throttled_total", "counter", "Requests that the scheduler made wait.", |it| {
        it.throttled.get() as f64
    }),
    ("throttled_seconds_total", "counter", "How long queues had such requests.", |it| {
        seconds(it.throttled_ns.get())
    }),
    ("cost_seconds_total", "counter", "The device time that it charged.", |it| {
        seconds(it.cost_ns.get())
    }),
    ("volume_errors_total", "counter", "Requests that the volume itself failed.", |it| {
        it.volume_errors.get() as f64
    }),
    ("reconnects_total", "counter", "Clients that resumed after losing a connection.", |it| {
        it.reconnects.get() as f64
    }),
    ("evictions_total", "counter", "Connections that an administrator evicted.", |it| {
        it.evictions.get() as f64
    }),
];

const RELOADS: [Family<Events>; 3] = [
    ("reloads_total", "counter", "Reloads that were asked for.", |it| it.reloads as f64),
    ("reload_failures_total", "counter", "Those of them that failed.", |it| {
        it.failed_reloads as f64
    }),
    ("last_reload_failed", "gauge", "1 if the latest reload failed.", |it| {
        it.has_last_reload_failed.into()
    }),
];

const RELAY_ONLY: [Family<Events>; 3] = [
    ("target_up", "gauge", "1 while every link to the target is up.", |it| {
        it.link_downtime.is_up().into()
    }),
    ("target_down_seconds_total", "counter", "How long that has not been so.", |it| {
        it.link_downtime.total(Instant::now()).as_secs_f64()
    }),
    ("reconnects_total", "counter", "Links to the target that were lost and made again.", |it| {
        it.relinks as f64
    }),
];

const BY_VOLUME: [Family<VolumeHealth>; 3] = [
    ("volume_up", "gauge", "1 unless the volume is unavailable or stalled.", |health| {
        health.downtime.is_up().into()
    }),
    ("volume_down_seconds_total", "counter", "How long it has been either.", |health| {
        health.downtime.total(Instant::now()).as_secs_f64()
    }),
    ("volume_oldest_request_seconds", "gauge", "The longest wait at its storage now.", |health| {
        health.oldest_request.as_secs_f64()
    }),
];

const BY_POOL: [Family<Space>; 2] = [
    ("pool_free_bytes", "gauge", "How much more its storage can take.", |space| {
        space.free_bytes as f64
    }),
    ("pool_total_bytes", "gauge", "How much its storage can hold.", |space| {
        space.total_bytes as f64
    }),
];

/// Writes a metric that has no labels.
pub fn write_metric(
    f: &mut Formatter<'_>,
    name: &str,
    kind: &str,
    help: &str,
    value: f64,
) -> fmt::Result {
    writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}\n{name} {value}")
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}

/// All of a server's metrics.
pub struct Page(pub Registry, pub Role);

impl Display for Page {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self(registry, role) = self;
        let meters = registry.all();
        let label = |[tenant, volume]: &[String; 2]| {
            format!("tenant=\"{}\",volume=\"{}\"", escape(tenant), escape(volume))
        };
        let meters: Vec<_> = meters.iter().map(|(names, meter)| (label(names), meter)).collect();
        let operations = || {
            let all =
                meters.iter().flat_map(|meter| Operation::ALL.map(|operation| (meter, operation)));
            // The rare operations show once they have been used.
            all.map(|((labels, meter), it)| (labels, it, &meter.operations[it as usize]))
                .filter(|(_, it, counts)| {
                    it.has_payload() || counts.succeeded.get() + counts.failed.get() > 0
                })
                .map(|(labels, it, counts)| {
                    (format!("{labels},operation=\"{}\"", it.name()), counts)
                })
        };
        let open = |f: &mut Formatter<'_>, name, kind, help| heading(f, *role, name, kind, help);

        for (name, kind, help, value) in BY_OPERATION {
            let name = open(f, name, kind, help)?;
            operations()
                .try_for_each(|(labels, it)| writeln!(f, "{name}{{{labels}}} {}", value(it)))?;
        }
        let target_only = TARGET_ONLY.into_iter().filter(|_| *role == Role::Target);
        for (name, kind, help, value) in GAUGES.into_iter().chain(target_only) {
            let name = open(f, name, kind, help)?;
            meters
                .iter()
                .try_for_each(|(labels, it)| writeln!(f, "{name}{{{labels}}} {}", value(it)))?;
        }
        let (events, relay_only) =
            (registry.events().clone(), RELAY_ONLY.into_iter().filter(|_| *role == Role::Relay));
        for (name, kind, help, value) in RELOADS.into_iter().chain(relay_only) {
            write_metric(f, &format!("zcstore_{role}_{name}"), kind, help, value(&events))?;
        }
        match role {
            Role::Target => write_storage(f, &events)?,
            _ => {
                let name = open(f, "link_up", "gauge", "1 while every link to this target is up.")?;
                for (target, is_up) in &events.targets {
                    writeln!(f, "{name}{{target=\"{}\"}} {}", escape(target), u8::from(*is_up))?;
                }
            }
        }
        let name = open(
            f,
            "refusals_total",
            "counter",
            "Links, connections and calls that were refused.",
        )?;
        for (cause, count) in &events.refusals {
            writeln!(f, "{name}{{cause=\"{cause}\"}} {count}")?;
        }
        let name =
            open(f, "latency_seconds", "histogram", "From taking a request to answering it.")?;
        operations().try_for_each(|(labels, counts)| histogram(f, &name, &labels, counts))
    }
}

/// Starts a family, and returns its whole name.
fn heading(
    f: &mut Formatter<'_>,
    role: Role,
    name: &str,
    kind: &str,
    help: &str,
) -> Result<String, fmt::Error> {
    let name = format!("zcstore_{role}_{name}");
    writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}").map(|()| name)
}

/// The state of a target's volumes and pools.
fn write_storage(f: &mut Formatter<'_>, events: &Events) -> fmt::Result {
    let open = |f: &mut Formatter<'_>, name, kind, help| heading(f, Role::Target, name, kind, help);
    let volumes = || events.volumes.iter().map(|(volume, health)| (escape(volume), health));
    for (name, kind, help, value) in BY_VOLUME {
        let name = open(f, name, kind, help)?;
        for (volume, health) in volumes() {
            writeln!(f, "{name}{{volume=\"{volume}\"}} {}", value(health))?;
        }
    }
    let name = open(f, "volume_problem", "gauge", "1 for what is wrong with a volume.")?;
    for (volume, health) in volumes() {
        let Some((cause, why)) = &health.problem else { continue };
        let (cause, why) = (events::label(*cause), escape(why));
        writeln!(f, "{name}{{volume=\"{volume}\",cause=\"{cause}\",reason=\"{why}\"}} 1")?;
    }

    let pools = || events.pools.iter().map(|(pool, space)| (escape(pool), space.as_ref()));
    let name = open(f, "pool_up", "gauge", "1 unless the pool is unavailable.")?;
    for (pool, space) in pools() {
        writeln!(f, "{name}{{pool=\"{pool}\"}} {}", u8::from(space.is_some()))?;
    }
    for (name, kind, help, value) in BY_POOL {
        let name = open(f, name, kind, help)?;
        for (pool, space) in pools().filter_map(|(pool, space)| Some((pool, space?))) {
            writeln!(f, "{name}{{pool=\"{pool}\"}} {}", value(space))?;
        }
    }
    Ok(())
}

fn histogram(f: &mut Formatter<'_>, name: &str, labels: &str, counts: &ByOperation) -> fmt::Result {
    let bounds = BOUNDS_US.iter().map(|us| seconds(us * 1000).to_string()).chain(["+Inf".into()]);
    let mut total = 0;
    for (bound, count) in bounds.zip(&counts.latencies) {
        total += count.get();
        writeln!(f, "{name}_bucket{{{labels},le=\"{bound}\"}} {total}")?;
    }
    writeln!(f, "{name}_sum{{{labels}}} {}", seconds(counts.latency_ns.get()))?;
    writeln!(f, "{name}_count{{{labels}}} {total}")
}

fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use zcstore_protocol::{Depth, Status};

    use super::*;
    use crate::{OpenConnection, Recorder};

    #[test]
    fn counts_show_under_escaped_names_and_gauges_come_back_to_zero() {
        let (registry, now) = (Registry::timed(), Instant::now());
        let presence = OpenConnection::new(registry.meter("a\"} 1\nb\\", ""));
        let mut recorder = Recorder::new(&presence, Depth::new(4).unwrap(), now);
        (0..3).for_each(|slot| recorder.begin(slot, now - Duration::from_secs(6)));
        recorder.end(0, Operation::Write, 512, Status::OK);
        recorder.end(1, Operation::Write, 512, Status::IO_ERROR);
        recorder.publish();

        let has = |name: &str, rest: &str| {
            let line =
                format!(r#"zcstore_relay_{name}{{tenant="a\"}} 1\nb\\",volume="default"{rest}"#);
            assert!(
                Page(registry.clone(), Role::Relay).to_string().lines().any(|it| it == line),
                "{line}"
            );
        };
        has("bytes_total", r#",operation="write"} 512"#);
        has("errors_total", r#",operation="write"} 1"#);
        has("latency_seconds_bucket", r#",operation="write",le="5"} 0"#);
        has("latency_seconds_bucket", r#",operation="write",le="+Inf"} 2"#);
        has("queue_depth", "} 1");
        drop((recorder, presence));
        has("queue_depth", "} 0");
        has("connections", "} 0");
    }
}
