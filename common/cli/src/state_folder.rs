//! Where a program keeps what must outlast it.

use std::env;
use std::path::PathBuf;

use zcstore_os::UserId;

/// systemd's choice for a service, or else the folder of this `name` in the system's or the user's
/// usual place.
pub fn usual_state_folder(name: &str) -> Option<PathBuf> {
    let first_of =
        |variable| env::split_paths(&env::var_os(variable)?).find(|path| path.is_absolute());
    let parent = match UserId::ours() {
        UserId::ROOT => Some("/var/lib".into()),
        _ => first_of("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state"))),
    };
    first_of("STATE_DIRECTORY").or(parent.map(|parent| parent.join(name)))
}
