//! Copying between a private buffer and a list of spans.

use zcstore_os::Span;

/// What is left of `spans` without their first `skip` bytes, up to `most` bytes.
pub fn parts<'a>(
    spans: impl Iterator<Item = Span<'a>>,
    mut skip: usize,
    mut most: usize,
) -> impl Iterator<Item = Span<'a>> {
    spans.map_while(move |span| {
        let start = skip.min(span.bytes());
        let (bytes, has_room) = (most.min(span.bytes() - start), most > 0);
        (skip, most) = (skip - start, most - bytes);
        has_room.then(|| span.part(start..start + bytes))
    })
}

/// Copies the front of `data` to `spans` after `skip`, and returns how much.
pub fn scatter<'a>(data: &[u8], spans: impl Iterator<Item = Span<'a>>, skip: usize) -> usize {
    parts(spans, skip, data.len()).fold(0, |done, part| {
        part.write(&data[done..][..part.bytes()]);
        done + part.bytes()
    })
}
