//! What is being served, in the words in which a reload reports its changes.

use zcstore_admin::Description;
use zcstore_cli::units::format_size;
use zcstore_protocol::control::shown_name;

use super::keys::Keys;
use crate::config::{CheckedTenant, Config, KEY_SETTINGS, Rights};
use crate::qos::Slo;
use crate::volume_spec::VolumeSpec;

/// `size` gives that of the file volume at a place in the file, if it is known.
pub fn describe(config: &Config, keys: &Keys, size: impl Fn(usize) -> Option<u64>) -> Description {
    let mut description = Description::default();
    let item_of = |volume: usize| config.volumes[volume].title();
    for (index, volume) in config.volumes.iter().enumerate() {
        let item = item_of(index);
        if !volume.is_pool() {
            description.set(&item, "access", access(volume.read_only));
        }
        match &volume.spec {
            VolumeSpec::Memory(size, _) => {
                description.set(&item, "memory", format_size(size.capacity))
            }
            VolumeSpec::Rbd(request) => description.set(&item, "rbd", &request.name),
            VolumeSpec::Pool(spec) => {
                let (key, value) = spec.place.as_written();
                description.set(&item, key, value);
                if let Some(bytes) = spec.max_bytes {
                    description.set(&item, "max_size", format_size(bytes));
                }
            }
            VolumeSpec::File(request) => {
                description.set(&item, "file", request.path.display());
                if let Some(bytes) = size(index) {
                    description.set(&item, "size", format_size(bytes));
                }
            }
        }
    }
    for (volume, model) in &config.models {
        let line = model.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        description.set(&item_of(*volume), "calibration", line);
    }
    config
        .tenants
        .iter()
        .for_each(|tenant| describe_tenant(&mut description, config, keys, tenant));
    for host in &config.hosts {
        description.set(&host.title(), "tenant", shown_name(&host.tenant));
        if host.open_discovery {
            description.set(&host.title(), "open_discovery", true);
        }
        for ((setting, _), key) in KEY_SETTINGS.into_iter().zip(keys.of_host(host)) {
            if let Some(key) = key {
                description.set(&host.title(), setting, format_args!("key {}", key.fingerprint()));
            }
        }
    }
    for (path, key) in &keys.shared {
        description.set(&key.name().to_string(), "file", path.display());
    }
    description
}

fn describe_tenant(
    description: &mut Description,
    config: &Config,
    keys: &Keys,
    tenant: &CheckedTenant,
) {
    let CheckedTenant { name, grants, terms, quota, .. } = tenant;
    let item = format!("tenant '{}'", shown_name(name));
    for &(volume, Rights { may_read, may_write, may_manage }) in grants {
        let volume = &config.volumes[volume];
        let rights = [
            may_read.then_some(access(!may_write)),
            (may_manage && volume.is_pool()).then_some("managed"),
        ];
        description.set(
            &item,
            volume.title(),
            Vec::from_iter(rights.into_iter().flatten()).join(", "),
        );
    }
    for (path, key) in keys.of(tenant) {
        description.set(&item, key.name(), path.display());
    }
    let number = |value: Option<u64>| value.map(|value| value.to_string());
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
