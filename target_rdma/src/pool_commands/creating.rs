//! Makes a volume: empty, as a clone, or from what its client writes.
//!
//! If the name is taken, the draft is made all the same and compared with that volume. So a command
//! that is repeated succeeds exactly if the volume is what it would have made.

use std::sync::MutexGuard;
use std::time::SystemTime;

use zcstore_cli::units::{approximate_size, format_size};
use zcstore_os::host;
use zcstore_protocol::control::pool::{Contents, Entry};
use zcstore_protocol::control::{Cause, Name, Text};
use zcstore_volume::Problem;

use super::{Done, Granted, Job, parse};

const SECTOR_BYTES: u64 = 512;
/// librbd keeps an object map only up to about this size.
const MAX_BYTES: u64 = 512 << 40;

impl Job {
    pub(super) fn create(
        &self,
        size: Option<u64>,
        contents: Contents,
        allows_oversize: bool,
    ) -> Done {
        let (name, granted) = self.managed(Some(false))?;
        let storage = &granted.pool.storage;
        let parent = if let Contents::Snapshot(snapshot) = &contents {
            Some(self.parent(snapshot, &name)?)
        } else {
            None
        };
        let least = parent.as_ref().map(|(.., bytes)| *bytes);
        let bytes = size.or(least).unwrap_or(0);
        check_size(bytes, SECTOR_BYTES)?;
        if let Some(least) = least.filter(|&least| least > bytes) {
            let why =
                format!("the snapshot has {}, and nothing shrinks a volume", format_size(least));
            return Err(Problem::new(Cause::Invalid, why));
        }

        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let hidden = name.draft(seconds, u64::from_le_bytes(host::random()?));
        let (mut draft, source) = {
            let _sizing = granted.hold_total();
            match storage.size_of(&name)? {
                // The draft can only ever take this volume's place, and with that its room.
                Some(other) if other == bytes => {}
                Some(other) => {
                    return Err(exists(&format!("another size, {}", format_size(other))));
                }
                None => {
                    // Such a size has been accepted in this pool before.
                    let is_known = parent.as_ref().is_some_and(|(_, parent, size)| {
                        parent.pool() == name.pool() && *size == bytes
                    });
                    granted.check_room(bytes, 0, allows_oversize || is_known)?;
                }
            }
            match (&parent, &contents) {
                (Some((from, snapshot, _)), _) => (
                    storage.clone_of(&hidden, bytes, &*from.pool.storage, snapshot)?,
                    format!(" from '{snapshot}'"),
                ),
                (None, Contents::Import(file)) => (
                    storage.draft(&hidden, bytes, file.as_str())?,
                    format!(" from the file '{file}'"),
                ),
                (None, _) => (storage.draft(&hidden, bytes, "")?, String::new()),
            }
        };
        draft.fill(&self.progress)?;
        if let Contents::Import(_) = contents {
            self.await_import(&hidden, &granted)?;
        }

        let is_published = {
            let _sizing = granted.hold_total();
            self.progress.confirm()?;
            storage.size_of(&name)?.is_none() && draft.publish(&name)?
        };
        if is_published {
            self.changed(format_args!("created volume '{name}' of {}{source}", format_size(bytes)))
        } else if draft.is_same_as(&name, &self.progress)? {
            Ok(vec![Entry::Unchanged])
        } else {
            Err(exists("other contents"))
        }
    }

    /// A clone's snapshot, with its pool and its size.
    fn parent(&self, snapshot: &Text, clone: &Name) -> Result<(Granted<'_>, Name, u64), Problem> {
        let (name, granted) = (parse(snapshot, Some(true))?, self.pool_of(snapshot.as_str())?);
        // Otherwise a manager of two pools could read one of them through the other.
        if !granted.rights.may_use && name.pool() != clone.pool() {
            let why = format!(
                "this tenant may not read pool '{}'; add that to its `read_only_pools`",
                name.pool()
            );
            return Err(Problem::new(Cause::Denied, why));
        }
        let bytes = granted.pool.storage.size_of(&name)?.ok_or(Problem::missing(&name))?;
        Ok((granted, name, bytes))
    }

    /// Lets the client fill a draft. Afterwards, nobody has that open.
    fn await_import(&self, draft: &Name, granted: &Granted<'_>) -> Result<(), Problem> {
        let set_owner = |tenant| {
            let key = (granted.rights.key, draft.clone());
            self.call(move |target| target.set_draft_owner(key, tenant))
        };
        set_owner(Some(self.tenant.clone()))?;
        (self.report)(Ok(vec![Entry::Draft(Text::of(draft))]));
        let published = self.published.recv();
        set_owner(None)?;
        let closed = self.while_closed(draft, granted, || Ok(()));
        published
            .map_err(|_| Problem::new(Cause::Cancelled, "its client has given the import up"))?;
        closed
    }
}

fn exists(how: &str) -> Problem {
    Problem::new(
        Cause::Exists,
        format!("it exists with {how}; choose another name, or remove it first"),
    )
}

pub fn check_size(bytes: u64, unit: u64) -> Result<(), Problem> {
    if (1..=MAX_BYTES).contains(&bytes) && bytes.is_multiple_of(unit) {
        return Ok(());
    }
    let why = format!(
        "its size must be a positive multiple of {unit}, up to {}, and {bytes} is not",
        format_size(MAX_BYTES)
    );
    Err(Problem::new(Cause::Invalid, why))
}

impl Granted<'_> {
    /// Keeps others from counting the pool, where a draft that gets its name meanwhile would be found
    /// under neither. Without a limit nobody counts, so one new volume need not wait for another.
    fn hold_total(&self) -> Option<MutexGuard<'_, ()>> {
        self.rights.max_bytes.map(|_| self.pool.hold_sizing())
    }

    /// Whether a volume may go from `former` bytes to `bytes`.
    pub(super) fn check_room(
        &self,
        bytes: u64,
        former: u64,
        allows_oversize: bool,
    ) -> Result<(), Problem> {
        let storage = &self.pool.storage;
        let why = match self.rights.max_bytes {
            Some(limit) => {
                let total = storage.provisioned_bytes()?.saturating_add(bytes - former);
                let [total_text, limit_text] = [total, limit].map(format_size);
                (total > limit).then(|| format!("the pool's volumes would have {total_text} in all, and its `max_size` is {limit_text}; remove some, or raise that"))
            }
            None if allows_oversize => None,
            None => {
                let whole = storage.space()?.total_bytes;
                let [size_text, whole_text] = [bytes, whole].map(approximate_size);
                (bytes > whole).then(|| format!("{size_text} is more than the pool's whole storage, {whole_text}; if that is meant, give --allow-oversize"))
            }
        };
        why.map_or(Ok(()), |why| Err(Problem::new(Cause::NoSpace, why)))
    }
}
