//! Recognises files that are not raw disk images.

use std::fmt;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use self::ForeignFormat::{Archive, Image};

/// How many of a file's first bytes, and of its last, tell its format.
const SECTOR: usize = 512;

/// A container that holds a disk, and is none itself. It is shown with the way to unpack it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForeignFormat {
    /// A virtual machine's image, by the name that `qemu-img` has for its format.
    Image(&'static str),
    /// A compressed file or an archive.
    Archive(&'static str),
}

/// Each with the place and the bytes of a magic number.
const HEADERS: &[(ForeignFormat, usize, &[u8])] = &[
    (Image("qcow"), 0, b"QFI\xFB\0\0\0\x01"),
    (Image("qcow2"), 0, b"QFI\xFB"),
    (Image("qed"), 0, b"QED\0"),
    (Image("vmdk"), 0, b"KDMV"),
    (Image("vmdk"), 0, b"COWD"),
    (Image("vmdk"), 0, b"# Disk DescriptorFile"),
    (Image("vhdx"), 0, b"vhdxfile"),
    (Image("vpc"), 0, b"conectix"),
    (Image("vdi"), 64, b"\x7F\x10\xDA\xBE"),
    (Image("parallels"), 0, b"WithoutFreeSpace"),
    (Image("parallels"), 0, b"WithouFreSpacExt"),
    (Image("bochs"), 0, b"Bochs Virtual HD Image"),
    (Archive("gzip"), 0, b"\x1F\x8B\x08"),
    (Archive("xz"), 0, b"\xFD7zXZ\0"),
    (Archive("zstd"), 0, b"\x28\xB5\x2F\xFD"),
    (Archive("bzip2"), 4, b"1AY&SY"),
    (Archive("lz4"), 0, b"\x04\x22\x4D\x18"),
    (Archive("zip"), 0, b"PK\x03\x04"),
    (Archive("7z"), 0, b"7z\xBC\xAF\x27\x1C"),
    (Archive("tar"), 257, b"ustar"),
];
const FOOTERS: &[(ForeignFormat, usize, &[u8])] =
    &[(Image("vpc"), 0, b"conectix"), (Image("dmg"), 0, b"koly\0\0\0\x04")];

impl ForeignFormat {
    /// That of a file that starts with `head`. `tail` is its last 512 bytes, or else empty.
    pub fn detect(head: &[u8], tail: &[u8]) -> Option<Self> {
        [(HEADERS, head), (FOOTERS, tail)].into_iter().find_map(|(signs, bytes)| {
            let shows =
                |at, magic| bytes.get(at..).is_some_and(|rest: &[u8]| rest.starts_with(magic));
            signs.iter().find(|&&(_, at, magic)| shows(at, magic)).map(|sign| sign.0)
        })
    }

    /// That of a file or device that is open without `O_DIRECT`. It keeps its position.
    pub fn of_file(mut file: &File) -> Option<Self> {
        let (position, end) = (file.stream_position().ok()?, file.seek(SeekFrom::End(0)).ok()?);
        file.seek(SeekFrom::Start(position)).ok()?;
        let [head, tail] = [0, end.saturating_sub(SECTOR as u64)].map(|offset| {
            let mut sector = vec![0; SECTOR];
            let length = file.read_at(&mut sector, offset).unwrap_or(0);
            sector.truncate(length);
            sector
        });
        Self::detect(&head, &tail)
    }

    /// Whether it is qcow2.
    pub fn is_qcow2(self) -> bool {
        self == Image("qcow2")
    }

    /// Why a target does not serve it.
    pub(crate) fn refusal(self) -> String {
        format!("{self}. To serve its bytes as they are, give --format raw, or `format = \"raw\"`")
    }
}

impl fmt::Display for ForeignFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Image(name) => {
                write!(
                    f,
                    "it is a {name} image; convert it with `qemu-img convert -f {name} -O raw`"
                )
            }
            Archive(name) => write!(f, "it is packed with {name}; unpack it"),
        }
    }
}
