//! NBD's fixed newstyle negotiation, on a blocking stream. All integers are big-endian.

use std::io::{self, ErrorKind, Read, Write};

use super::device::Device;
use super::header::{Extensions, MAX_PAYLOAD};
use super::reply::ALLOCATION_CONTEXT;

const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x0003_E889_0455_65A9;

const FIXED_NEWSTYLE: u16 = 1 << 0;
const NO_ZEROES: u16 = 1 << 1;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;
const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
const REP_ERR_INVALID: u32 = 1 << 31 | 3;
const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;
const REP_ERR_TOO_BIG: u32 = 1 << 31 | 9;

const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;

const ALLOCATION: &[u8] = b"base:allocation";

/// A name has at most 4 KiB, and a client has a handful of options.
const MAX_OPTION_BYTES: u32 = 64 << 10;
const MAX_OPTIONS: usize = 256;

impl Device {
    /// The replies to an option that does not end the negotiation by itself.
    fn replies(
        &self,
        option: u32,
        data: &[u8],
        extensions: &mut Extensions,
    ) -> Vec<(u32, Vec<u8>)> {
        let info = |kind: u16, data: &[u8]| (REP_INFO, [&kind.to_be_bytes(), data].concat());
        match (option, requested_name(data)) {
            (OPT_LIST, _) if data.is_empty() => {
                let entry =
                    [&(self.name.len() as u32).to_be_bytes(), self.name.as_bytes()].concat();
                vec![(REP_SERVER, entry), (REP_ACK, Vec::new())]
            }
            (OPT_INFO | OPT_GO, Some(name)) if self.is_named(name) => {
                let sizes =
                    [self.minimum_size, self.preferred_size, MAX_PAYLOAD].map(u32::to_be_bytes);
                let export = info(INFO_EXPORT, &self.size_and_flags(*extensions));
                vec![export, info(INFO_BLOCK_SIZE, sizes.as_flattened()), (REP_ACK, Vec::new())]
            }
            (OPT_INFO | OPT_GO, Some(_)) => no_such_export(),
            (OPT_STRUCTURED_REPLY, _) if data.is_empty() => {
                extensions.structured_replies = true;
                vec![(REP_ACK, Vec::new())]
            }
            (OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT, _) => {
                self.contexts(option == OPT_SET_META_CONTEXT, data, extensions)
            }
            (OPT_LIST | OPT_INFO | OPT_GO | OPT_STRUCTURED_REPLY, _) => {
                refuse(REP_ERR_INVALID, "malformed option")
            }
            _ => refuse(REP_ERR_UNSUP, ""),
        }
    }

    /// Lists the metadata contexts that match a client's queries, or selects them.
    fn contexts(
        &self,
        selects: bool,
        data: &[u8],
        extensions: &mut Extensions,
    ) -> Vec<(u32, Vec<u8>)> {
        // Even a selection that fails replaces the last one.
        extensions.allocation &= !selects;
        let queries = match context_queries(data) {
            _ if selects && !extensions.structured_replies => {
                return refuse(REP_ERR_INVALID, "ask for structured replies first");
            }
            None => return refuse(REP_ERR_INVALID, "malformed option"),
            Some((name, _)) if !self.is_named(name) => return no_such_export(),
            Some((_, queries)) => queries,
        };
        let is_listed = !selects && (queries.is_empty() || queries.contains(&&b"base:"[..]));
        let matches = is_listed || queries.contains(&ALLOCATION);
        extensions.allocation |= selects && matches;
        let id = if selects { ALLOCATION_CONTEXT } else { 0 };
        let context = matches.then(|| (REP_META_CONTEXT, [&id.to_be_bytes(), ALLOCATION].concat()));
        context.into_iter().chain([(REP_ACK, Vec::new())]).collect()
    }
}

fn refuse(kind: u32, why: &str) -> Vec<(u32, Vec<u8>)> {
    vec![(kind, why.into())]
}

fn no_such_export() -> Vec<(u32, Vec<u8>)> {
    refuse(REP_ERR_UNKNOWN, "no such export; leave the name out")
}

/// Takes a length and that many bytes off the front.
fn take_string<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = data.split_first_chunk()?;
    let (string, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    *data = rest;
    Some(string)
}

/// The export's name and the queries, in an option about metadata contexts.
fn context_queries(mut data: &[u8]) -> Option<(&[u8], Vec<&[u8]>)> {
    let name = take_string(&mut data)?;
    let (count, mut rest) = data.split_first_chunk()?;
    let queries =
        (0..u32::from_be_bytes(*count)).map(|_| take_string(&mut rest)).collect::<Option<_>>()?;
    rest.is_empty().then_some((name, queries))
}

/// The name in an `OPT_INFO` or `OPT_GO`. What it asks to be told is ignored: we tell all we have.
fn requested_name(mut data: &[u8]) -> Option<&[u8]> {
    let name = take_string(&mut data)?;
    let (count, requests) = data.split_first_chunk()?;
    (requests.len() == 2 * usize::from(u16::from_be_bytes(*count))).then_some(name)
}

/// Returns `None` unless the client goes on to the transmission phase. It reads nothing of that.
pub fn negotiate(
    stream: &mut (impl Read + Write),
    device: &Device,
) -> io::Result<Option<Extensions>> {
    let ours = FIXED_NEWSTYLE | NO_ZEROES;
    stream.write_all(&[&b"NBDMAGIC"[..], OPTION_MAGIC, &ours.to_be_bytes()].concat())?;
    let theirs = u32::from_be_bytes(read(stream)?);
    if theirs & !u32::from(ours) != 0 {
        return Err(invalid("it set flags that were not offered"));
    }
    let mut extensions = Extensions::default();
    for _ in 0..MAX_OPTIONS {
        if read(stream)? != *OPTION_MAGIC {
            return Err(invalid("it sent no NBD option"));
        }
        let [option, length] = [read(stream)?, read(stream)?].map(u32::from_be_bytes);
        if length > MAX_OPTION_BYTES {
            reply(stream, option, REP_ERR_TOO_BIG, &[])?;
            return Err(invalid("it sent an option of more than 64 KiB"));
        }
        let mut data = vec![0; length as usize];
        stream.read_exact(&mut data)?;
        match option {
            OPT_EXPORT_NAME if device.is_named(&data) => {
                let padding = if theirs & u32::from(NO_ZEROES) == 0 { &[0; 124][..] } else { &[] };
                return stream
                    .write_all(&[&device.size_and_flags(extensions), padding].concat())
                    .map(|()| Some(extensions));
            }
            OPT_EXPORT_NAME => {
                return Err(invalid("it asked for another export; leave the name out"));
            }
            // The client need not wait for the acknowledgement.
            OPT_ABORT => return reply(stream, option, REP_ACK, &[]).or(Ok(())).map(|()| None),
            _ => {}
        }
        for (kind, data) in device.replies(option, &data, &mut extensions) {
            reply(stream, option, kind, &data)?;
            if (option, kind) == (OPT_GO, REP_ACK) {
                return Ok(Some(extensions));
            }
        }
    }
    Err(invalid("it sent options without end"))
}

fn read<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

fn reply(stream: &mut impl Write, option: u32, kind: u32, data: &[u8]) -> io::Result<()> {
    let fields = [option, kind, data.len() as u32].map(u32::to_be_bytes);
    stream.write_all(&[&REPLY_MAGIC.to_be_bytes(), fields.as_flattened(), data].concat())
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}
