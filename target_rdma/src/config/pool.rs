//! Checks one `[[pool]]`.

use std::path::Path;

use toml::Spanned;
use zcstore_protocol::control::check_part;
use zcstore_rbd::{ImageName, Login};
use zcstore_volume::{FolderRequest, RbdRequest};

use super::syntax::{self, Mistake};
use super::volume::CheckedVolume;
use crate::pool_spec::{PoolPlace, PoolSpec};
use crate::volume_size::DEFAULT_BLOCK_SIZE;
use crate::volume_spec::VolumeSpec;

/// Paths are relative to `base`. `earlier` are the volumes, and the pools before it.
pub fn check(
    written: syntax::Pool,
    base: &Path,
    earlier: &[CheckedVolume],
) -> Result<CheckedVolume, Mistake> {
    let syntax::Pool { name, folder, rbd, ceph_conf, ceph_user, max_size, volatile } = written;
    check_part("pool", name.get_ref()).map_err(|rule| Mistake::new(&name, "name", rule))?;
    let (key, value, place) = match (&folder, &rbd) {
        (Some(folder), None) => {
            for (key, value) in [("ceph_conf", &ceph_conf), ("ceph_user", &ceph_user)] {
                value.as_ref().map_or(Ok(()), |value| {
                    Err(Mistake::new(value, key, "it is for a pool with `rbd`"))
                })?;
            }
            if folder.get_ref().is_empty() {
                return Err(Mistake::new(folder, "folder", "name a folder"));
            }
            let is_volatile = volatile.is_some_and(Spanned::into_inner);
            (
                "folder",
                folder,
                PoolPlace::Folder(FolderRequest { path: base.join(folder.get_ref()), is_volatile }),
            )
        }
        (None, Some(rbd)) => {
            let parsed = format!("{}/image", rbd.get_ref())
                .parse::<ImageName>()
                .ok()
                .filter(|name| name.snapshot.is_none());
            let parsed = parsed.ok_or_else(|| {
                Mistake::new(rbd, "rbd", "expected Ceph's POOL or POOL/NAMESPACE, as in rbd")
            })?;
            let login = Login {
                configuration: ceph_conf.map(|path| base.join(path.get_ref())),
                user: ceph_user.map(Spanned::into_inner),
            };
            let (name, block_size) =
                (ImageName { image: String::new(), ..parsed }, DEFAULT_BLOCK_SIZE as u32);
            ("rbd", rbd, PoolPlace::Rbd(RbdRequest { name, login, block_size, is_raw: false }))
        }
        _ => return Err(Mistake::new(&name, "name", "a pool has either `folder` or `rbd`")),
    };
    if let Some(size) = max_size.as_ref().filter(|size| size.get_ref().0 == 0) {
        return Err(Mistake::new(
            size,
            "max_size",
            "give a size, or leave the key out for no limit",
        ));
    }

    let prefix = format!("{}/", name.get_ref());
    if let Some(other) = earlier.iter().find(|other| other.name.starts_with(&prefix)) {
        let why = format_args!(
            "the [[volume]] '{}' would seem to be in this pool; rename one of them",
            other.name
        );
        return Err(Mistake::new(&name, "name", why));
    }
    if let Some(other) = earlier.iter().find(|other| is_on_ceph_in(&other.spec, &place)) {
        let why = format_args!(
            "this pool's tenants could reach the images of '{}'; give each a namespace of its own",
            other.name
        );
        return Err(Mistake::new(value, key, why));
    }
    let spec = PoolSpec { place, max_bytes: max_size.map(|size| size.get_ref().0) };
    Ok(CheckedVolume::pool(name.get_ref(), spec, vec![(key, value.span())]))
}

/// For folders, only a look at the paths can tell.
fn is_on_ceph_in(spec: &VolumeSpec, pool: &PoolPlace) -> bool {
    let (
        VolumeSpec::Rbd(other) | VolumeSpec::Pool(PoolSpec { place: PoolPlace::Rbd(other), .. }),
        PoolPlace::Rbd(own),
    ) = (spec, pool)
    else {
        return false;
    };
    let [one, other] = [own, other]
        .map(|request| (&request.login.configuration, &request.name.pool, &request.name.namespace));
    one == other
}
