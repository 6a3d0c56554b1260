//! Whether an image may get a new client.

use zcstore_rbd::{Error, Image, Pool};

use super::identity::Rollbacks;
use super::{SECTOR_BYTES, records};
use crate::file::ForeignFormat;

/// What `rbd encryption format` puts at the start of an image, and of a clone.
const ENCRYPTION_HEADERS: [&[u8]; 2] = [b"LUKS\xBA\xBE", b"RBDL\xBA\xBE"];

/// Checks what the image's header says.
pub fn check_header(image: &Image) -> Result<(), Error> {
    image.check_name()?;
    image.check_settings()?;
    Rollbacks::read(&image.header()?)?.check_finished(image.client().name())?;
    let (name, bytes) = (image.client().name(), image.bytes()?);
    let whole = bytes.next_multiple_of(SECTOR_BYTES.into());
    if bytes != whole {
        return Err(Error::Unfit(format!(
            "the image has {bytes} bytes, which is not a whole number of sectors; grow it with `rbd \
             resize --size {whole}B {name}`"
        )));
    }
    Ok(())
}

/// Checks that the image's data can be read, and that it is a disk.
pub fn check_data(image: &Image, is_raw: bool) -> Result<(), Error> {
    image.pools()?.iter().try_for_each(Pool::check_readable)?;
    // A guest may write anything to its own disk.
    if is_raw || records::may_be_clients_format(image)? {
        return Ok(());
    }
    let Some(container) = container(image)? else { return Ok(()) };
    Err(Error::Unfit(format!(
        "the image is not a plain disk: {container}. To serve its bytes as they are, give --format \
         raw, or `format = \"raw\"`"
    )))
}

/// The last writer has gone. Unless that has left a container, any later one is somebody else's.
pub fn note_what_writers_left(image: &Image) -> Result<(), Error> {
    match container(image)? {
        Some(_) => Ok(()),
        None => records::mark_plain(image),
    }
}

/// What the image holds if that is not a disk, and what to do about it.
fn container(image: &Image) -> Result<Option<String>, Error> {
    let Some(last) = image.bytes()?.checked_sub(SECTOR_BYTES.into()) else { return Ok(None) };
    let [head, tail] = [0, last].map(|offset| image.read(offset, SECTOR_BYTES as usize));
    let (head, tail) = (head?, tail?);
    if ENCRYPTION_HEADERS.iter().any(|magic| head.starts_with(magic)) {
        let why = "it has a LUKS header, as `rbd encryption format` writes; zcstore does not \
                   decrypt it, and a write could destroy its keys";
        return Ok(Some(why.into()));
    }
    Ok(ForeignFormat::detect(&head, &tail).map(|format| format.to_string()))
}
