//! What a target is to serve: the volumes and tenants of `--config`, or the volume of its flags.
//! Nothing here touches a volume or a key file, since either may be missing or may hang.

mod check;
mod limits;
mod names;
mod nvme_host;
mod pool;
mod syntax;
mod tenant;
mod volume;

use std::path::{Path, PathBuf};

use zcstore_cli::{Usage, read_text};
use zcstore_rbd::Login;
use zcstore_volume::RbdRequest;

use self::check::CheckedFile;
pub use self::nvme_host::{CheckedHost, KEY_SETTINGS};
pub use self::syntax::Mistake;
pub use self::tenant::{CheckedTenant, Rights, Terms};
pub use self::volume::CheckedVolume;
use crate::pool_spec::{PoolPlace, PoolSpec};
use crate::qos::Model;
use crate::volume_spec::VolumeSpec;

const MAX_BYTES: u64 = 16 << 20;

/// A configuration that has been checked.
pub struct Config {
    /// The file's path and text, unless it comes from flags.
    file: Option<(PathBuf, String)>,
    /// The pools follow the volumes.
    pub volumes: Vec<CheckedVolume>,
    pub tenants: Vec<CheckedTenant>,
    pub hosts: Vec<CheckedHost>,
    /// Each with the place of a volume on its device.
    pub models: Vec<(usize, Model)>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, Usage> {
        let text = read_text(path, MAX_BYTES)
            .map_err(|error| Usage::new(format!("{}: {error:#}", path.display())))?;
        let checked =
            syntax::parse(&text).and_then(|file| check::check(file, &path.with_file_name("")));
        let CheckedFile { volumes, tenants, hosts, models } =
            checked.map_err(|mistake| report(path, &text, &mistake))?;
        Ok(Self { file: Some((path.into(), text)), volumes, tenants, hosts, models })
    }

    /// What flags describe. All of it is the default tenant's.
    pub fn of_flags(volumes: Vec<CheckedVolume>) -> Self {
        let tenants = vec![CheckedTenant::default_of(volumes.len())];
        Self { file: None, volumes, tenants, hosts: Vec::new(), models: Vec::new() }
    }

    /// Fills in what its volumes on Ceph leave out.
    pub fn with_login(mut self, usual: &Login) -> Self {
        for volume in &mut self.volumes {
            if let VolumeSpec::Rbd(RbdRequest { login, .. })
            | VolumeSpec::Pool(PoolSpec {
                place: PoolPlace::Rbd(RbdRequest { login, .. }),
                ..
            }) = &mut volume.spec
            {
                login.configuration = login.configuration.take().or(usual.configuration.clone());
                login.user = login.user.take().or(usual.user.clone());
            }
        }
        self
    }

    pub fn path(&self) -> Option<&Path> {
        self.file.as_ref().map(|(path, _)| path.as_path())
    }

    pub fn is_file(&self) -> bool {
        self.file.is_some()
    }

    pub fn report(&self, mistake: &Mistake) -> Usage {
        self.file
            .as_ref()
            .map_or_else(|| Usage::new(&mistake.why), |(path, text)| report(path, text, mistake))
    }

    /// Adds a volume's name and line to an error that is no mistake in the file.
    pub fn blame(&self, volume: &CheckedVolume, error: anyhow::Error) -> anyhow::Error {
        let Some((path, text)) = &self.file else { return error };
        let line = volume.mistake("", "").line(text);
        error.context(format!("{}, line {line}: {}", path.display(), volume.title()))
    }
}

fn report(path: &Path, text: &str, mistake: &Mistake) -> Usage {
    let key =
        if mistake.key.is_empty() { String::new() } else { format!(", key `{}`", mistake.key) };
    let why = mistake.why.replace("--capacity", "`capacity`");
    Usage::new(format!("{}, line {}{key}: {}", path.display(), mistake.line(text), why))
}
