//! A pool that is a Ceph pool or namespace. A volume is the image of its name. Each call logs in by
//! itself, so the pool holds no login in between, and a blocklisted one spoils nothing else.

mod new_image;
mod removal;

use std::any::Any;
use std::io::ErrorKind;
use std::sync::Arc;

use zcstore_os::host;
use zcstore_protocol::control::pool::{Space, VolumeInfo};
use zcstore_protocol::control::{Name, Text, VolumeId, check_part};
use zcstore_rbd::{Client, Error, Header, Image, ImageName, SnapshotInfo};

use self::new_image::{NewImage, have_same_bytes};
use super::identity::Rollbacks;
use super::pooled::PATIENCE;
use super::rollback::roll_back;
use super::users::{Among, check_unused};
use super::{RbdRequest, RbdVolume, fencing, records};
use crate::custody::{LockState, Problem};
use crate::pool::{Draft, Label, Pool, PoolVolume};
use crate::progress::Progress;

/// It holds nothing open.
pub struct CephPool(RbdRequest);

impl CephPool {
    /// The pool that is reached as `request` says, whichever image that names. This does not wait.
    pub fn new(request: RbdRequest) -> Self {
        Self(request)
    }

    /// The request for one of its volumes, if it has any.
    pub fn any_volume(&self) -> Result<Option<RbdRequest>, Problem> {
        let mut names = self.0.log_in()?.images("")?.into_iter().map(|(name, _)| name);
        Ok(names
            .find(|name| check_part("volume", name).is_ok())
            .map(|name| self.request(&name, None)))
    }

    fn request(&self, image: &str, snapshot: Option<&str>) -> RbdRequest {
        let name = ImageName {
            image: image.into(),
            snapshot: snapshot.map(Into::into),
            ..self.0.name.clone()
        };
        RbdRequest { name, is_raw: Name::time_of_draft(image).is_some(), ..self.0.clone() }
    }

    /// A login for the volume of this name, and its header if it exists.
    fn find(&self, name: &Name) -> Result<(Arc<Client>, Option<Header>), Error> {
        let client = self.request(name.volume(), None).log_in()?;
        let header = client.look_up(name.volume())?.map(|id| Header::new(&client, &id));
        Ok((client, header))
    }

    /// The same for one that has to exist, with no rollback or snapshot left half done. It adds the
    /// snapshot that `name` names, if there is one.
    fn require(&self, name: &Name) -> Result<(Arc<Client>, Header, Option<SnapshotInfo>), Problem> {
        let (client, header) = self.find(name)?;
        let header = header.ok_or(Problem::missing(&name.without_snapshot()))?;
        if !Rollbacks::read(&header)?.is_finished() {
            roll_back(&Image::open_for_reading(&client)?, None)?;
        }
        let snapshot = complete_snapshot(&header, name)?;
        Ok((client, header, snapshot))
    }
}

/// The one that `name` names.
fn snapshot_of(header: &Header, name: &Name) -> Result<Option<SnapshotInfo>, Error> {
    Ok(header
        .snapshots()?
        .into_iter()
        .find(|snapshot| snapshot.is_users && Some(&*snapshot.name) == name.snapshot()))
}

/// The same, once it can be opened and cloned.
fn complete_snapshot(header: &Header, name: &Name) -> Result<Option<SnapshotInfo>, Error> {
    if name.snapshot().is_none() {
        return Ok(None);
    }
    let found = snapshot_of(header, name)?;
    if let Some(snapshot) = &found {
        header.at(snapshot).supply_object_map()?;
    }
    Ok(found)
}

/// The same login, for another image or snapshot of its pool.
fn sibling(
    client: &Arc<Client>,
    image: &str,
    snapshot: Option<&str>,
) -> Result<Arc<Client>, Error> {
    client.sibling(ImageName {
        image: image.into(),
        snapshot: snapshot.map(Into::into),
        ..client.name().clone()
    })
}

/// What `look` finds of each image that is wanted. One may be removed meanwhile.
fn each_image<T>(
    client: &Arc<Client>,
    is_wanted: impl Fn(&str) -> bool,
    look: impl Fn(&str, &Header) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let wanted = client.images("")?.into_iter().filter(|(name, _)| is_wanted(name));
    let found = wanted.map(|(name, id)| look(&name, &Header::new(client, &id)));
    found
        .filter(|found| !found.as_ref().is_err_and(|error| error.is(ErrorKind::NotFound)))
        .collect()
}

fn used_bytes(header: &Header) -> Option<u64> {
    Some(header.objects()?.iter().map(|object| object.end - object.start).sum())
}

fn describe(client: &Arc<Client>, name: &str, header: &Header) -> Result<VolumeInfo, Error> {
    let records = records::read(header).unwrap_or_default();
    let has_writer = || {
        let lock = Image::open_unwatched(&sibling(client, name, None)?)
            .and_then(|image| fencing::lock_state(&image));
        lock.map(|lock| matches!(lock, LockState::Target(_)))
    };
    let is_connected = records::has_holders(header)? && has_writer().unwrap_or(false);
    let (claim, label) = (records.claim_at_rest(is_connected), records::read_label(header)?);
    Ok(VolumeInfo {
        bytes: header.bytes()?,
        used_bytes: used_bytes(header),
        claim,
        ..label.describe(name)
    })
}

impl Pool for CephPool {
    fn is_multi_target(&self) -> bool {
        true
    }

    fn space(&self) -> Result<Space, Problem> {
        let client = self.0.log_in()?;
        let (id, (stored, free_bytes)) =
            (VolumeId(host::digest(&client.scope()?)), client.space()?);
        Ok(Space { id, total_bytes: stored.saturating_add(free_bytes), free_bytes })
    }

    fn sweep(&self) -> Result<(), Problem> {
        removal::sweep(&self.0.log_in()?)
    }

    fn volumes(&self) -> Result<Vec<VolumeInfo>, Problem> {
        let client = self.0.log_in()?;
        let is_volume = |name: &str| check_part("volume", name).is_ok();
        Ok(each_image(&client, is_volume, |name, header| describe(&client, name, header))?)
    }

    fn ids(&self) -> Result<Vec<(String, VolumeId)>, Problem> {
        let is_volume = |name: &str| check_part("volume", name).is_ok();
        let id =
            |name: &str, header: &Header| Ok((name.into(), super::identity::volume_id(header)?));
        Ok(each_image(&self.0.log_in()?, is_volume, id)?)
    }

    fn snapshots(&self, volume: &Name) -> Result<Vec<VolumeInfo>, Problem> {
        let (_, Some(header)) = self.find(volume)? else { return Ok(Vec::new()) };
        let describe = |snapshot: SnapshotInfo| VolumeInfo {
            name: Text::of(format_args!("{}@{}", volume.volume(), snapshot.name)),
            bytes: snapshot.bytes,
            used_bytes: used_bytes(&header.at(&snapshot)),
            created: Some(snapshot.created),
            ..VolumeInfo::default()
        };
        Ok(header
            .snapshots()?
            .into_iter()
            .filter(|snapshot| snapshot.is_users)
            .map(describe)
            .collect())
    }

    fn provisioned_bytes(&self) -> Result<u64, Problem> {
        let counts =
            |name: &str| check_part("volume", name).is_ok() || Name::time_of_draft(name).is_some();
        let sizes = each_image(&self.0.log_in()?, counts, |_, header| header.bytes())?;
        Ok(sizes.into_iter().fold(0, u64::saturating_add))
    }

    fn size_of(&self, name: &Name) -> Result<Option<u64>, Problem> {
        Ok(match (self.find(name)?.1, name.snapshot()) {
            (Some(header), None) => Some(header.bytes()?),
            (Some(header), Some(_)) => snapshot_of(&header, name)?.map(|snapshot| snapshot.bytes),
            (None, _) => None,
        })
    }

    fn open(&self, name: &Name, user: &str) -> Result<Arc<dyn PoolVolume>, Problem> {
        let (.., found) = self.require(name)?;
        if name.snapshot().is_some() && found.is_none() {
            return Err(Problem::missing(name));
        }
        let volume =
            RbdVolume::start_for(self.request(name.volume(), name.snapshot()), Some(user.into()))?;
        volume.prepare(false, PATIENCE)?;
        Ok(Arc::new(volume))
    }

    fn draft(&self, name: &Name, bytes: u64, source: &str) -> Result<Box<dyn Draft>, Problem> {
        let client = self.request(name.volume(), None).log_in()?;
        NewImage::make(&client, bytes, &Label::new(source), || client.create_image(bytes))
    }

    fn clone_of(
        &self,
        name: &Name,
        bytes: u64,
        from: &dyn Pool,
        snapshot: &Name,
    ) -> Result<Box<dyn Draft>, Problem> {
        let from =
            (from as &dyn Any).downcast_ref::<Self>().filter(|from| from.0.login == self.0.login);
        let from = from
            .ok_or_else(Problem::other_storage)?
            .request(snapshot.volume(), snapshot.snapshot());
        let client = self.request(name.volume(), None).log_in()?;
        let parent = client.sibling(from.name)?;
        if let Some(id) = parent.look_up(snapshot.volume())? {
            complete_snapshot(&Header::new(&parent, &id), snapshot)?;
        }
        NewImage::make(&client, bytes, &Label::new(&snapshot.to_string()), || {
            client.clone_image(&parent)
        })
    }

    fn is_current(&self, snapshot: &Name, progress: &Progress) -> Result<bool, Problem> {
        let (client, ..) = self.require(snapshot)?;
        let past =
            Image::open_unwatched(&sibling(&client, snapshot.volume(), snapshot.snapshot())?)?;
        have_same_bytes([&past, &Image::open_unwatched(&client)?], progress)
    }

    fn remove(&self, name: &Name, progress: &Progress) -> Result<bool, Problem> {
        let Some(snapshot) = name.snapshot() else {
            let (client, Some(_)) = self.find(name)? else { return Ok(false) };
            return removal::remove(&client, progress).map(|()| true);
        };
        let (client, Some(header)) = self.find(name)? else { return Ok(false) };
        if snapshot_of(&header, name)?.is_none() {
            if !header.half_removed_snapshots()?.is_empty() {
                let image = Image::open(&client)?;
                fencing::past_dead_holder(&image, || image.finish_snapshot_removals())?;
            }
            return Ok(false);
        }
        let (client, ..) = self.require(name)?;
        let image = Image::open(&client)?;
        check_unused(&image, Some(snapshot), Among::Targets)?;
        progress.confirm()?;
        fencing::past_dead_holder(&image, || image.remove_snapshot(snapshot))?;
        Ok(true)
    }

    fn roll_back(&self, snapshot: &Name, progress: &Progress) -> Result<(), Problem> {
        let (client, header, found) = self.require(snapshot)?;
        let found = found.ok_or(Problem::missing(snapshot))?;
        // A refusal should not cost a dead target's client its lock, or hold up a live one.
        let image = Image::open_for_reading(&client)?;
        check_unused(&image, None, Among::Anybody)?;
        records::read(&header)?.check_unclaimed()?;
        roll_back(&image, Some((&found.name, progress)))
    }
}
