//! Checks one `[[volume]]`.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use toml::Spanned;
use zcstore_protocol::control::shown_name;
use zcstore_rbd::{ImageName, Login};
use zcstore_volume::{FileRequest, RbdRequest};

use super::syntax::{self, Mistake, Size};
use crate::pool_spec::PoolSpec;
use crate::volume_size::{DEFAULT_BLOCK_SIZE, VolumeSize, check_block_size, check_rbd_block_size};
use crate::volume_spec::{Filling, VolumeSpec};

/// Or a pool.
pub struct CheckedVolume {
    pub name: String,
    pub spec: VolumeSpec,
    pub read_only: bool,
    /// Where each key that it has is in the file, starting with its `file`, `memory` or `rbd`.
    places: Vec<(&'static str, Range<usize>)>,
}

impl CheckedVolume {
    /// The one that flags describe.
    pub fn unnamed(spec: VolumeSpec, read_only: bool) -> Self {
        Self { name: String::new(), spec, read_only, places: Vec::new() }
    }

    pub fn pool(name: &str, spec: PoolSpec, places: Vec<(&'static str, Range<usize>)>) -> Self {
        Self { name: format!("{name}/"), spec: VolumeSpec::Pool(spec), read_only: false, places }
    }

    /// The same once it is being served, when its first content no longer matters.
    pub fn without_content(&self) -> Self {
        Self {
            name: self.name.clone(),
            spec: self.spec.without_content(),
            places: self.places.clone(),
            ..*self
        }
    }

    pub fn is_pool(&self) -> bool {
        matches!(self.spec, VolumeSpec::Pool(_))
    }

    /// As messages name it.
    pub fn title(&self) -> String {
        match self.is_pool() {
            true => format!("pool '{}'", self.name.trim_end_matches('/')),
            false => format!("volume '{}'", shown_name(&self.name)),
        }
    }

    /// A mistake at `key`, or at the first of them if it has no such key.
    pub fn mistake(&self, key: &str, why: impl Display) -> Mistake {
        let found = self.places.iter().find(|it| it.0 == key).or(self.places.first());
        let (key, place) = found.cloned().unwrap_or_default();
        Mistake { place, key: key.into(), why: why.to_string() }
    }
}

/// What no two volumes may have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Store {
    /// As it is written, since even a look at the path could hang.
    File(PathBuf),
    Image(Option<PathBuf>, ImageName),
}

/// `taken` is what the volumes before it have.
pub fn check(
    written: syntax::Volume,
    folder: &Path,
    taken: &mut BTreeSet<Store>,
) -> Result<CheckedVolume, Mistake> {
    let syntax::Volume {
        name,
        file,
        memory,
        rbd,
        ceph_conf,
        ceph_user,
        capacity,
        block_size,
        read_only,
        format,
        volatile,
    } = written;
    let places = [
        ("file", file.as_ref().map(Spanned::span)),
        ("memory", memory.as_ref().map(Spanned::span)),
        ("rbd", rbd.as_ref().map(Spanned::span)),
        ("capacity", capacity.as_ref().map(Spanned::span)),
        ("block_size", block_size.as_ref().map(Spanned::span)),
        ("read_only", read_only.as_ref().map(Spanned::span)),
    ];
    let places = places.into_iter().filter_map(|(key, place)| Some((key, place?))).collect();
    let read_only = read_only.is_some_and(Spanned::into_inner);
    let bytes = |size: &Option<Spanned<Size>>| size.as_ref().map(|it| it.get_ref().0);
    let of_ceph = [("ceph_conf", &ceph_conf), ("ceph_user", &ceph_user)]
        .into_iter()
        .find_map(|(key, it)| Some((key, it.as_ref()?)));
    if let Some((key, value)) = of_ceph.filter(|_| rbd.is_none()) {
        return Err(Mistake::new(value, key, "it is for a volume with `rbd`"));
    }
    if let Some(rbd) = &rbd {
        if file.is_some() || memory.is_some() {
            return Err(Mistake::new(
                rbd,
                "rbd",
                "a volume has only one of `file`, `memory` and `rbd`",
            ));
        }
        if let Some(capacity) = &capacity {
            return Err(Mistake::new(capacity, "capacity", "it is for a file; use `rbd resize`"));
        }
        let request = RbdRequest {
            name: rbd.get_ref().parse().map_err(|why| Mistake::new(rbd, "rbd", why))?,
            login: Login {
                configuration: ceph_conf.map(|it| folder.join(it.get_ref())),
                user: ceph_user.map(Spanned::into_inner),
            },
            block_size: check_rbd_block_size(bytes(&block_size)).map_err(|why| Mistake {
                place: block_size.as_ref().map_or(rbd.span(), Spanned::span),
                key: "block_size".into(),
                why,
            })?,
            is_raw: format.is_some(),
        };
        if !taken.insert(Store::Image(request.login.configuration.clone(), request.name.clone())) {
            return Err(Mistake::new(
                rbd,
                "rbd",
                "another volume has this image; give both tenants that one",
            ));
        }
        return Ok(CheckedVolume {
            name: name.into_inner(),
            spec: VolumeSpec::Rbd(request),
            read_only,
            places,
        });
    }
    let spec = match (&file, &memory, &capacity) {
        (Some(file), None, _) => {
            let path = folder.join(file.get_ref());
            let request = FileRequest {
                path,
                capacity: bytes(&capacity),
                block_size: bytes(&block_size),
                read_only,
                is_raw: format.is_some(),
                is_volatile: volatile.is_some_and(Spanned::into_inner),
            };
            request.check_settings().map_err(|error| Mistake::new(file, "file", error))?;
            if !taken.insert(Store::File(request.path.clone())) {
                return Err(Mistake::new(
                    file,
                    "file",
                    "another volume has this file; give both tenants that one",
                ));
            }
            VolumeSpec::File(request)
        }
        (None, Some(memory), None) => {
            let size = check_block_size(bytes(&block_size).unwrap_or(DEFAULT_BLOCK_SIZE));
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
            VolumeSpec::Memory(VolumeSize { capacity, block_size }, Filling::default())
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
            return Err(Mistake::new(
                &name,
                "name",
                "this volume needs `file` or `memory`, or `rbd`",
            ));
        }
    };
    Ok(CheckedVolume { name: name.into_inner(), spec, read_only, places })
}
