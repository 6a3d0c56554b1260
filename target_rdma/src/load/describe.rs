//! What is being served, in the words in which a reload reports its changes.

use std::path::PathBuf;

use zcstore_admin::Description;
use zcstore_cli::units::format_size;
use zcstore_protocol::control::shown_name;
use zcstore_transport::link::Key;

use super::open_volume::OpenVolume;
use crate::config::{CheckedTenant, Config};
use crate::qos::Slo;
use crate::volume_spec::VolumeSpec;

pub fn describe(
    config: &Config,
    shared_keys: &[(PathBuf, Key)],
    volumes: &[OpenVolume],
) -> Description {
    let mut description = Description::default();
    let item_of = |volume: usize| format!("volume '{}'", shown_name(&config.volumes[volume].name));
    for (index, (volume, open)) in config.volumes.iter().zip(volumes).enumerate() {
        let (item, size) = (item_of(index), format_size(open.served.volume.geometry().capacity));
        description.set(&item, "access", access(volume.read_only));
        match &volume.spec {
            VolumeSpec::Memory(..) => description.set(&item, "memory", size),
            VolumeSpec::Rbd(request) => description.set(&item, "rbd", &request.name),
            VolumeSpec::File(request) => {
                description.set(&item, "file", request.path.display());
                description.set(&item, "size", size);
            }
        }
    }
    for (volume, model) in &config.models {
        let line = model.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        description.set(&item_of(*volume), "calibration", line);
    }
    config.tenants.iter().for_each(|tenant| describe_tenant(&mut description, config, tenant));
    for (path, key) in shared_keys {
        description.set(&key.name().to_string(), "file", path.display());
    }
    description
}

fn describe_tenant(description: &mut Description, config: &Config, tenant: &CheckedTenant) {
    let CheckedTenant { name, grants, terms, quota, keys, .. } = tenant;
    let item = format!("tenant '{}'", shown_name(name));
    for &(volume, read_only) in grants {
        let name = shown_name(&config.volumes[volume].name);
        description.set(&item, format_args!("volume '{name}'"), access(read_only));
    }
    for (path, key) in keys {
        description.set(&item, key.name(), path.display());
    }
    let number = |value: Option<u64>| value.map(|it| it.to_string());
    for (setting, value) in [
        ("slo", terms.slo.map(objective)),
        ("weight", number(terms.slo.is_none().then_some(terms.weight))),
        ("max_iops", number(terms.max_iops)),
        ("max_connections", number(quota.connections)),
        ("max_queues", number(quota.queues)),
        ("max_lent_memory", quota.lent_bytes.map(format_size)),
    ] {
        if let Some(value) = value {
            description.set(&item, setting, value);
        }
    }
}

fn objective(Slo { iops, read_percent, request_bytes, p95_latency_us, burst_ms }: Slo) -> String {
    format!(
        "{{ iops = {iops}, p95_latency_us = {p95_latency_us}, read_percent = {read_percent}, \
         request_size = {request_bytes}, burst_ms = {burst_ms} }}"
    )
}

fn access(read_only: bool) -> &'static str {
    if read_only { "read-only" } else { "read-write" }
}
