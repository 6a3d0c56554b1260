//! From the file as it is written to volumes and tenants that make sense. Nothing is opened or
//! created here, but for reading keys.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use toml::Spanned;
use zcstore_cli::read_key;
use zcstore_protocol::limits::{MAX_TENANTS, MAX_TRANSFER};
use zcstore_transport::link::Key;

use super::syntax::{self, Mistake, Size};
use crate::qos::{self, Model, Slo, Wish};
use crate::shape::{self, Shape};
use crate::volume::FileRequest;
use crate::volume_flags::{DEFAULT_BLOCK_SIZE, Recipe};

const MAX_NAME_BYTES: usize = 99;
const IOPS: RangeInclusive<u64> = 1..=1_000_000_000;

pub struct VolumePlan {
    pub name: Spanned<String>,
    pub recipe: Recipe,
    pub read_only: bool,
}

pub struct TenantPlan {
    pub name: String,
    /// Each volume's place among the plans, and whether the tenant may only read it.
    pub grants: Vec<(usize, bool)>,
    pub wish: Wish,
    pub slo_as_written: Option<syntax::Slo>,
    pub key: Option<Key>,
}

pub struct Plans {
    pub volumes: Vec<VolumePlan>,
    pub tenants: Vec<TenantPlan>,
    /// Each with the place of a volume on its device.
    pub models: Vec<(usize, Model)>,
}

/// Paths are relative to `folder`.
pub fn check(file: syntax::File, folder: &Path) -> Result<Plans, Mistake> {
    if file.volume.is_empty() {
        return Err(Mistake {
            place: 0..0,
            key: "volume".into(),
            why: "there is no [[volume]]".into(),
        });
    }
    let places = index_names(file.volume.iter().map(|it| &it.name), "volume")?;
    index_names(file.tenant.iter().map(|it| &it.name), "tenant")?;
    let (mut paths, mut memory_bytes) = (BTreeSet::new(), 0);
    let volumes =
        file.volume.into_iter().map(|it| volume(it, folder, &mut paths, &mut memory_bytes));
    let volumes: Vec<_> = volumes.collect::<Result<_, _>>()?;
    let tenants = file.tenant.into_iter().map(|it| tenant(it, &places, folder));
    let mut tenants: Vec<_> = tenants.collect::<Result<_, _>>()?;
    if tenants.is_empty() {
        let grants = (0..volumes.len()).map(|volume| (volume, false)).collect();
        let wish = Wish { slo: None, weight: 1, cap: None };
        tenants.push(TenantPlan {
            name: String::new(),
            grants,
            wish,
            slo_as_written: None,
            key: None,
        });
    }
    let models =
        file.calibration.into_iter().map(|syntax::Calibration { volume, read, write, curve }| {
            let model = Model { read, write, curve: curve.get_ref().clone() };
            if !model.is_sound() {
                return Err(Mistake::new(
                    &curve,
                    "curve",
                    "this is no measured calibration; run --calibrate again",
                ));
            }
            Ok((find(&places, &volume, "volume")?, model))
        });
    Ok(Plans { volumes, tenants, models: models.collect::<Result<_, _>>()? })
}

fn index_names<'a>(
    names: impl Iterator<Item = &'a Spanned<String>>,
    kind: &str,
) -> Result<BTreeMap<String, usize>, Mistake> {
    let mut places = BTreeMap::new();
    for (place, name) in names.enumerate() {
        let why = match name.get_ref() {
            _ if place == MAX_TENANTS => format!("there can be at most {MAX_TENANTS} {kind}s"),
            text if !(1..=MAX_NAME_BYTES).contains(&text.len()) => {
                format!("a name has 1 to {MAX_NAME_BYTES} bytes")
            }
            text if text.contains(char::is_control) => "a name has no control characters".into(),
            text if places.insert(text.clone(), place).is_some() => {
                format!("there is another {kind} '{text}'")
            }
            _ => continue,
        };
        return Err(Mistake::new(name, "name", why));
    }
    Ok(places)
}

fn find(
    places: &BTreeMap<String, usize>,
    name: &Spanned<String>,
    key: &str,
) -> Result<usize, Mistake> {
    let unknown = || {
        Mistake::new(
            name,
            key,
            format_args!("there is no [[volume]] named '{}'", name.get_ref().escape_debug()),
        )
    };
    places.get(name.get_ref()).copied().ok_or_else(unknown)
}

/// `paths` and `memory_bytes` are what the volumes before it have taken.
fn volume(
    written: syntax::Volume,
    folder: &Path,
    paths: &mut BTreeSet<PathBuf>,
    memory_bytes: &mut u64,
) -> Result<VolumePlan, Mistake> {
    let syntax::Volume { name, file, memory, capacity, block_size, read_only } = written;
    let bytes = |size: &Option<Spanned<Size>>| size.as_ref().map(|it| it.get_ref().0);
    let recipe = match (&file, &memory, &capacity) {
        (Some(file), None, _) => {
            let path = folder.join(file.get_ref());
            let request = FileRequest {
                path,
                capacity: bytes(&capacity),
                block_size: bytes(&block_size),
                read_only,
            };
            let in_our_words = |error: String| error.replace("--capacity", "`capacity`");
            request
                .check()
                .map_err(|error| Mistake::new(file, "file", in_our_words(error.to_string())))?;
            let path = resolve(&request.path).map_err(|error| {
                Mistake::new(file, "file", format_args!("its folder cannot be used: {error}"))
            })?;
            if !paths.insert(path) {
                return Err(Mistake::new(
                    file,
                    "file",
                    "another volume has this file; give both tenants that one",
                ));
            }
            Recipe::File(request)
        }
        (None, Some(memory), None) => {
            let size = shape::check_block_size(bytes(&block_size).unwrap_or(DEFAULT_BLOCK_SIZE));
            let block_size = size.map_err(|rule| {
                Mistake::new(block_size.as_ref().unwrap_or(memory), "block_size", rule)
            })?;
            let capacity = memory.get_ref().0;
            if capacity == 0 || !capacity.is_multiple_of(block_size.into()) {
                return Err(Mistake::new(
                    memory,
                    "memory",
                    format_args!("it must be a positive multiple of the block size, {block_size}"),
                ));
            }
            *memory_bytes = memory_bytes.saturating_add(capacity);
            zcstore_os::host::check_available_memory(*memory_bytes)
                .map_err(|error| Mistake::new(memory, "memory", error))?;
            Recipe::Memory(Shape { capacity, block_size }, None)
        }
        (None, Some(_), Some(capacity)) => {
            return Err(Mistake::new(
                capacity,
                "capacity",
                "it is for a file; `memory` is a size itself",
            ));
        }
        (Some(_), Some(memory), _) => {
            return Err(Mistake::new(
                memory,
                "memory",
                "a volume has `file` or `memory`, not both",
            ));
        }
        (None, None, _) => {
            return Err(Mistake::new(&name, "name", "this volume needs `file` or `memory`"));
        }
    };
    Ok(VolumePlan { name, recipe, read_only })
}

/// The same for every way of writing a path, of which the last part need not exist.
fn resolve(path: &Path) -> std::io::Result<PathBuf> {
    let name = path.file_name().unwrap_or_default();
    path.canonicalize().or_else(|_| Ok(path.with_file_name(".").canonicalize()?.join(name)))
}

fn tenant(
    written: syntax::Tenant,
    places: &BTreeMap<String, usize>,
    folder: &Path,
) -> Result<TenantPlan, Mistake> {
    let syntax::Tenant { name, volumes, read_only_volumes, slo, weight, max_iops, psk_file } =
        written;
    let mut grants = BTreeMap::new();
    for (key, list, read_only) in
        [("volumes", volumes, false), ("read_only_volumes", read_only_volumes, true)]
    {
        for volume in list {
            if grants.insert(find(places, &volume, key)?, read_only).is_some() {
                return Err(Mistake::new(&volume, key, "the tenant has this volume already"));
            }
        }
    }
    if grants.is_empty() {
        return Err(Mistake::new(
            &name,
            "name",
            "this tenant needs `volumes` or `read_only_volumes`",
        ));
    }
    for (key, value) in [("weight", &weight), ("max_iops", &max_iops)] {
        if let (Some(value), Some(_)) = (value, &slo) {
            return Err(Mistake::new(
                value,
                key,
                "it is for best-effort tenants; leave it or `slo` out",
            ));
        }
    }
    let wish = Wish {
        slo: slo.as_ref().map(objective).transpose()?,
        weight: weight.map_or(Ok(1), |it| within(&it, "weight", 1..=10_000))?,
        cap: max_iops.map(|it| within(&it, "max_iops", IOPS)).transpose()?.map(qos::cap),
    };
    let key = psk_file.map(|it| {
        read_key(&folder.join(it.get_ref())).map_err(|why| Mistake::new(&it, "psk_file", why))
    });
    Ok(TenantPlan {
        name: name.into_inner(),
        grants: grants.into_iter().collect(),
        wish,
        slo_as_written: slo,
        key: key.transpose()?,
    })
}

fn objective(slo: &syntax::Slo) -> Result<Slo, Mistake> {
    let optional = |value: &Option<_>, key, range, default| {
        value.as_ref().map_or(Ok(default), |it| within(it, key, range))
    };
    let size = slo.request_size.as_ref().map(|it| Spanned::new(it.span(), it.get_ref().0 as i64));
    Ok(Slo {
        iops: within(&slo.iops, "iops", IOPS)?,
        p95_latency_us: within(&slo.p95_latency_us, "p95_latency_us", 1..=60_000_000)?,
        read_percent: optional(&slo.read_percent, "read_percent", 0..=100, 100)? as u8,
        request_bytes: optional(&size, "request_size", 1..=MAX_TRANSFER.into(), 4096)? as u32,
        burst_ms: optional(&slo.burst_ms, "burst_ms", 1..=60_000, 100)?,
    })
}

fn within(value: &Spanned<i64>, key: &str, range: RangeInclusive<u64>) -> Result<u64, Mistake> {
    let (number, least, most) = (*value.get_ref(), range.start(), range.end());
    let outside = || {
        Mistake::new(
            value,
            key,
            format_args!("{number} is outside the allowed range of {least} to {most}"),
        )
    };
    number.try_into().ok().filter(|it| range.contains(it)).ok_or_else(outside)
}
