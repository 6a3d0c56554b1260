//! What an image's header says. Asking it takes one round trip, where opening the image takes many.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::Arc;

use crate::client::Client;
use crate::encoding::Decoder;
use crate::error::Error;

/// The bits of an image's features.
pub(crate) mod feature {
    pub const STRIPING: u64 = 1 << 1;
    pub const EXCLUSIVE_LOCK: u64 = 1 << 2;
    pub const OBJECT_MAP: u64 = 1 << 3;
    pub const JOURNALING: u64 = 1 << 6;
    pub const MIGRATING: u64 = 1 << 9;
    pub const DIRTY_CACHE: u64 = 1 << 14;
}

/// In place of a snapshot's id, for the image itself.
pub(crate) const NO_SNAPSHOT: u64 = u64::MAX - 1;
const READ: &str = "read the image's header";
/// Two of the kinds of snapshot. Groups and mirroring have their own.
const USERS_SNAPSHOT: u32 = 0;
const TRASHED_SNAPSHOT: u32 = 2;
/// The operation feature of an image with a snapshot in the trash.
const HAS_TRASH: u64 = 1 << 3;
const OBJECT_MAP_INVALID: u64 = 1;
const OBJECT_MAY_EXIST: u8 = 1;

/// That of an image, as it is now or as it was at one of its snapshots.
#[derive(Clone)]
pub struct Header {
    pub(crate) client: Arc<Client>,
    pub(crate) id: String,
    pub(crate) snapshot: u64,
}

/// One of an image's snapshots.
pub struct SnapshotInfo {
    pub(crate) id: u64,
    kind: u32,
    /// Without its image.
    pub name: String,
    /// Whether it is an ordinary one. One that has been removed stays for as long as it has clones.
    pub is_users: bool,
    /// Its size.
    pub bytes: u64,
    /// In seconds since 1970.
    pub created: u64,
    /// How many images read what they have not written from it.
    pub clones: u32,
}

impl Header {
    /// That of the image with this id in the client's pool.
    pub fn new(client: &Arc<Client>, id: &str) -> Self {
        Self { client: client.clone(), id: id.into(), snapshot: NO_SNAPSHOT }
    }

    /// That of one of its snapshots.
    pub fn at(&self, snapshot: &SnapshotInfo) -> Self {
        Self { snapshot: snapshot.id, ..self.clone() }
    }

    pub(crate) fn call(&self, method: &CStr, input: &[u8], action: &str) -> Result<Vec<u8>, Error> {
        self.client.call(&header_of(&self.id), method, input, action)
    }

    /// The same for this image or snapshot through any client, and for no other.
    pub fn identity(&self) -> Result<String, Error> {
        // Stored records name an image by this number.
        let snapshot = if self.snapshot == NO_SNAPSHOT { u64::MAX } else { self.snapshot };
        Ok(format!("{}/{}/{snapshot}", self.client.scope()?, self.id))
    }

    /// Its size.
    pub fn bytes(&self) -> Result<u64, Error> {
        Ok(self.sizes()?.1)
    }

    /// That of its objects, and its own.
    fn sizes(&self) -> Result<(u64, u64), Error> {
        let answer = self.call(c"get_size", &self.snapshot.to_le_bytes(), READ)?;
        let mut answer = Decoder(&answer);
        let object_bytes = answer.take(1).and_then(|order| 1_u64.checked_shl(order[0].into()));
        object_bytes.zip(answer.long()).ok_or(Error::garbled(READ))
    }

    /// Equal for two images that are clones of one snapshot, or of none.
    pub fn parent(&self) -> Result<Vec<u8>, Error> {
        self.call(c"parent_get", &[], READ)
    }

    /// The image's snapshots of every kind, oldest first.
    pub fn snapshots(&self) -> Result<Vec<SnapshotInfo>, Error> {
        let context = self.call(c"get_snapcontext", &[], READ)?;
        let mut context = Decoder(&context);
        let (_latest, count) = context.long().zip(context.number()).ok_or(Error::garbled(READ))?;
        let ids: Vec<_> = (0..count).map_while(|_| context.long()).collect();
        ids.into_iter().rev().filter_map(|id| self.snapshot(id).transpose()).collect()
    }

    /// Those whose removal has begun, and that no clone needs.
    pub fn half_removed_snapshots(&self) -> Result<Vec<SnapshotInfo>, Error> {
        let features = self.call(c"op_features_get", &[], READ)?;
        if Decoder(&features).long().ok_or(Error::garbled(READ))? & HAS_TRASH == 0 {
            return Ok(Vec::new());
        }
        let mut snapshots = self.snapshots()?;
        snapshots.retain(|snapshot| snapshot.kind == TRASHED_SNAPSHOT && snapshot.clones == 0);
        Ok(snapshots)
    }

    pub(crate) fn snapshot(&self, id: u64) -> Result<Option<SnapshotInfo>, Error> {
        let decode = |snapshot: Vec<u8>| {
            let mut fields = Decoder(&snapshot).versioned()?;
            let (id, kind, name) = (fields.long()?, fields.versioned()?.number()?, fields.text()?);
            let (bytes, created, _nanos) =
                (fields.long()?, fields.number()?.into(), fields.number()?);
            let (is_users, clones) = (kind == USERS_SNAPSHOT, fields.number()?);
            Some(SnapshotInfo { id, kind, name, is_users, bytes, created, clones })
        };
        let found = self.client.find(&header_of(&self.id), c"snapshot_get", &id.to_le_bytes())?;
        found.map(|snapshot| decode(snapshot).ok_or(Error::garbled(READ))).transpose()
    }

    /// The ranges for which it has objects of its own, unless it has no object map that can be
    /// trusted. With striping, only their total is right.
    pub fn objects(&self) -> Option<Vec<Range<u64>>> {
        let flags = self.call(c"get_flags", &self.snapshot.to_le_bytes(), READ).ok()?;
        Decoder(&flags).long().filter(|flags| flags & OBJECT_MAP_INVALID == 0)?;
        let map = self.load_object_map().ok()??;
        let ((object_bytes, bytes), mut map) = (self.sizes().ok()?, Decoder(&map));
        let count = Decoder(map.counted()?).versioned()?.long()?.min(bytes.div_ceil(object_bytes));

        // Each object has two bits, starting from the top of a byte. Zero means that it is absent.
        let states = map.take(count.div_ceil(4) as usize)?;
        let exists = |object: &u64| states[*object as usize / 4] << (object % 4 * 2) >> 6 != 0;
        let range = |object: u64| object * object_bytes..bytes.min((object + 1) * object_bytes);
        Some((0..count).filter(exists).map(range).collect())
    }

    /// Gives a snapshot that lacks its object map one in which any object may exist. librbd makes the map
    /// after the snapshot, and cannot open or clone a snapshot whose maker died in between.
    pub fn supply_object_map(&self) -> Result<(), Error> {
        if !matches!(self.load_object_map(), Ok(None)) {
            return Ok(());
        }
        let features = self.call(c"get_features", &self.snapshot.to_le_bytes(), READ)?;
        if Decoder(&features).long().ok_or(Error::garbled(READ))? & feature::OBJECT_MAP == 0 {
            return Ok(());
        }
        let (object_bytes, bytes) = self.sizes()?;
        let input = [&bytes.div_ceil(object_bytes).to_le_bytes()[..], &[OBJECT_MAY_EXIST]].concat();
        let action = "complete the snapshot";
        self.client.call(&self.object_map(), c"object_map_resize", &input, action).map(drop)
    }

    fn load_object_map(&self) -> Result<Option<Vec<u8>>, Error> {
        self.client.find(&self.object_map(), c"object_map_load", &[])
    }

    fn object_map(&self) -> String {
        match self.snapshot {
            NO_SNAPSHOT => format!("rbd_object_map.{}", self.id),
            snapshot => format!("rbd_object_map.{}.{snapshot:016x}", self.id),
        }
    }
}

pub(crate) fn header_of(id: &str) -> String {
    format!("rbd_header.{id}")
}
