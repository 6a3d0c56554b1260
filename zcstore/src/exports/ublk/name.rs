//! An export's name, by which its successor finds its device and udev makes a link to that.

use std::fmt;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, bail};
use zcstore_os::{host, outwait_predecessor};
use zcstore_protocol::control::shown_name;
use zcstore_ublk::DeviceId;

/// The package's udev rule and unit name it too.
const FOLDER: &str = "/run/zcstore-ublk";
const MAX_BYTES: usize = 99;

/// It needs no quoting in a path, a udev property or a shell.
#[derive(Clone, Debug)]
pub struct Name(String);

impl Name {
    pub fn of_volume(volume: Option<&str>) -> Self {
        Self(
            shown_name(volume.unwrap_or_default())
                .chars()
                .take(MAX_BYTES)
                .map(|it| if is_allowed(it) { it } else { '_' })
                .collect(),
        )
    }

    /// What the kernel keeps of it.
    pub fn label(&self) -> u64 {
        u128::from_le_bytes(host::digest(&format!("zcstore ublk {self}"))) as u64
    }

    /// Where its state file used to be by default.
    pub fn volatile_state_path(&self) -> PathBuf {
        Path::new(FOLDER).join(format!("{self}.state"))
    }

    /// Keeps any other export from having this name, until the result is dropped.
    pub fn lock(&self) -> anyhow::Result<File> {
        let path = Path::new(FOLDER).join(format!("{self}.lock"));
        let take = || {
            fs::create_dir_all(FOLDER)?;
            let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => Err(ErrorKind::ResourceBusy.into()),
                locked => locked.map(|()| file).map_err(io::Error::from),
            }
        };
        match outwait_predecessor(take) {
            Err(error) if error.kind() == ErrorKind::ResourceBusy => {
                bail!("an export called '{self}' is running; stop it, or give another --name")
            }
            taken => taken.with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    /// Leaves it where udev's rule looks for the name of a device.
    pub fn publish(&self, id: DeviceId) -> io::Result<()> {
        fs::write(properties_path(id), format!("ZCSTORE_NAME={self}\n"))
    }

    /// So that the next device with this id, which may be another program's, does not get the name.
    pub fn withdraw(id: DeviceId) {
        // A device that was never started has none.
        let _ = fs::remove_file(properties_path(id));
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (1..=MAX_BYTES).contains(&text.len()) && text.chars().all(is_allowed) {
            true => Ok(Self(text.into())),
            false => Err(format!(
                "a name has 1 to {MAX_BYTES} ASCII letters, digits, dots, hyphens and underscores"
            )),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn is_allowed(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}

fn properties_path(id: DeviceId) -> PathBuf {
    Path::new(FOLDER).join(format!("{}.properties", id.name()))
}
