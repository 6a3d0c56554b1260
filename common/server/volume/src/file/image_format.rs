//! Recognises files that are not raw disk images, which zcstore would serve byte for byte.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// How many of a file's first bytes tell its format.
const HEADER_BYTES: usize = 512;

/// The names that `qemu-img` has for them, each with the place and the bytes of its magic number.
const IMAGES: [(&str, usize, &[u8]); 8] = [
    ("qcow2", 0, b"QFI\xFB"),
    ("qed", 0, b"QED\0"),
    ("vmdk", 0, b"KDMV"),
    ("vmdk", 0, b"# Disk DescriptorFile"),
    ("vhdx", 0, b"vhdxfile"),
    ("vpc", 0, b"conectix"),
    ("vdi", 64, b"\x7F\x10\xDA\xBE"),
    ("parallels", 0, b"WithoutFreeSpace"),
];
const ARCHIVES: [(&str, &[u8]); 5] = [
    ("gzip", b"\x1F\x8B\x08"),
    ("xz", b"\xFD7zXZ\0"),
    ("zstd", b"\x28\xB5\x2F\xFD"),
    ("bzip2", b"BZh91AY&SY"),
    ("zip", b"PK\x03\x04"),
];

/// If a file that starts with `header` is not raw: what it is, and what to do about it.
pub fn foreign_format(header: &[u8]) -> Option<String> {
    let image = IMAGES
        .iter()
        .find(|(_, at, magic)| header.get(*at..).is_some_and(|it| it.starts_with(magic)));
    let archive = ARCHIVES.iter().find(|(_, magic)| header.starts_with(magic));
    let fix = match (image, archive) {
        (Some((name, ..)), _) => format!(
            "it looks like a {name} image; to get the disk inside it, use `qemu-img convert -f {name} -O raw`"
        ),
        (None, Some((name, _))) => {
            format!("it looks compressed with {name}; to get the disk inside it, unpack it first")
        }
        (None, None) => return None,
    };
    Some(format!("its bytes are taken as they are, but {fix}"))
}

/// The same for an open file.
pub fn foreign_format_of(file: &File) -> Option<String> {
    let mut header = [0; HEADER_BYTES];
    let length = file.read_at(&mut header, 0).ok()?;
    foreign_format(&header[..length])
}
