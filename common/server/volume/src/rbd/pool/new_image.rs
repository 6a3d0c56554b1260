//! The draft of a volume on Ceph.

use std::sync::Arc;

use zcstore_protocol::control::Name;
use zcstore_rbd::{Client, Error, Image};

use super::{removal, sibling};
use crate::custody::Problem;
use crate::pool::{Draft, Label, are_same};
use crate::progress::Progress;
use crate::rbd::records;

pub struct NewImage {
    client: Arc<Client>,
    /// Its watch tells every target that the draft's maker is alive.
    image: Option<Image>,
    is_published: bool,
}

impl NewImage {
    /// `create` makes the client's image, with at most this size.
    pub fn make(
        client: &Arc<Client>,
        bytes: u64,
        label: &Label,
        create: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Box<dyn Draft>, Problem> {
        let mut draft = Self { client: client.clone(), image: None, is_published: false };
        create()?;
        let image = draft.image.insert(Image::open(client)?);
        if image.bytes()? < bytes {
            image.grow(bytes)?;
        }
        records::store_label(&image.header()?, label)?;
        // Opening it again lets go of the lock that librbd may have taken.
        draft.image = Some(Image::open(client)?);
        Ok(Box::new(draft))
    }

    fn image(&self) -> &Image {
        self.image.as_ref().expect("it is taken only at the end")
    }
}

impl Draft for NewImage {
    fn publish(&mut self, name: &Name) -> Result<bool, Problem> {
        let hidden = &self.client.name().image;
        // Nothing would lead a sweep to this link afterwards.
        self.client.unlink(hidden)?;
        self.is_published = self.client.rename(&self.image().id()?, hidden, name.volume())?;
        Ok(self.is_published)
    }

    fn is_same_as(&self, name: &Name, progress: &Progress) -> Result<bool, Problem> {
        let other = Image::open_unwatched(&sibling(&self.client, name.volume(), None)?)?;
        have_same_bytes([self.image(), &other], progress)
    }
}

impl Drop for NewImage {
    fn drop(&mut self) {
        self.image = None;
        if !self.is_published
            && let Err(problem) = removal::discard(&self.client, &self.client.name().image)
        {
            log::debug!("{}: it is left for a sweep: {}", self.client.name(), problem.why);
        }
    }
}

pub fn have_same_bytes(images: [&Image; 2], progress: &Progress) -> Result<bool, Problem> {
    let [one, other] = [images[0].header()?, images[1].header()?];
    let bytes = one.bytes()?;
    if other.bytes()? != bytes {
        return Ok(false);
    }
    // Where neither has an object, both read the same parent, or zeros.
    let is_comparable =
        one.parent()? == other.parent()? && !images[0].is_striped()? && !images[1].is_striped()?;
    let objects = one.objects().zip(other.objects()).filter(|_| is_comparable);
    let data = objects.map_or(Vec::from_iter(Some(0..bytes)), |(one, other)| [one, other].concat());
    are_same(data, progress, |offset, bytes| {
        Ok([images[0].read(offset, bytes)?, images[1].read(offset, bytes)?])
    })
}
