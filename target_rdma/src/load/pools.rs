//! What a load finds out about pools.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use zcstore_cli::Usage;

use super::errands::{Errands, PATIENCE};
use super::look::folder_of;
use crate::config::Config;
use crate::pool_spec::PoolPlace;
use crate::volume_spec::VolumeSpec;

/// Fails unless a pool on Ceph answers within `timeout`.
pub fn check_ceph(place: &PoolPlace, timeout: Duration) -> anyhow::Result<()> {
    if let PoolPlace::Folder(_) = place {
        return Ok(());
    }
    let pool = place.pool(None);
    let answer = Errands::default().run_one(PathBuf::new(), move || Ok(pool.space()), timeout);
    let answer = answer.or(Err(zcstore_rbd::Error::NoAnswer(timeout)))?;
    answer.map(drop).map_err(|problem| anyhow!(problem.why))
}

/// Refuses a pool whose folder has a file that is meant for something else, since the pool's tenants
/// could read and remove that.
pub fn check_folders(config: &Config, errands: &mut Errands) -> Result<(), Usage> {
    let pools = Vec::from_iter(
        config.volumes.iter().filter_map(|pool| Some((pool, &folder_of(pool)?.path))),
    );
    if pools.is_empty() {
        return Ok(());
    }
    let files = config.volumes.iter().filter_map(|volume| match &volume.spec {
        VolumeSpec::File(request) => Some((volume.title(), request.path.clone())),
        _ => None,
    });
    let files = files.chain(config.path().map(|path| ("the configuration".into(), path.into())));
    let all = Vec::from_iter(
        pools.iter().map(|(pool, path)| (pool.title(), path.join("volume"))).chain(files),
    );

    let real_folder = |path: PathBuf| {
        (path.clone(), move || {
            Ok(path.canonicalize().unwrap_or(path).with_file_name(".").canonicalize()?)
        })
    };
    let found =
        errands.run(all.iter().map(|(_, path)| real_folder(path.clone())).collect(), PATIENCE);
    for (index, (pool, _)) in pools.iter().enumerate() {
        let Ok(own) = &found[index] else { continue };
        let mut later = all.iter().zip(&found).skip(index + 1);
        if let Some(((other, _), _)) = later.find(|(_, folder)| folder.as_ref().ok() == Some(own)) {
            let why = format_args!(
                "{} would let its tenants reach {other}, which is in {} too; give the pool a folder of its own",
                pool.title(),
                own.display()
            );
            return Err(config.report(&pool.mistake("folder", why)));
        }
    }
    Ok(())
}
