//! Which release of NVIDIA's suite a program stands in for, as told by the name it runs under.

use std::ffi::OsStr;
use std::path::Path;

use clap::Command;
use zcstore_transport::shm::ChannelName;

/// Whose defaults and output a program takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// zcstore's, under any name that is not NVIDIA's.
    Own,
    /// Those of DOCA 2.10.
    Doca2,
    /// Those of DOCA 3.3.
    Doca3,
}

const NAMES: [(&str, Release); 6] = [
    ("doca_storage_zero_copy_initiator_comch", Release::Doca2),
    ("doca_storage_zero_copy_comch_to_rdma", Release::Doca2),
    ("doca_storage_zero_copy_target_rdma", Release::Doca2),
    ("doca_storage_initiator_comch", Release::Doca3),
    ("doca_storage_comch_to_rdma_zero_copy", Release::Doca3),
    ("doca_storage_target_rdma", Release::Doca3),
];

impl Release {
    /// The NVIDIA name that `program` ends in, if any, and its release.
    pub(crate) fn named_by(program: &OsStr) -> Option<(&'static str, Self)> {
        let file = Path::new(program).file_name()?;
        NAMES.into_iter().find(|(name, _)| file == *name)
    }

    /// Whether the program runs under one of NVIDIA's names.
    pub fn is_nvidia(self) -> bool {
        self != Self::Own
    }

    /// The channel's name unless a flag gives another.
    pub fn usual_channel(self) -> &'static str {
        if self == Self::Doca3 { "doca_storage_comch" } else { ChannelName::DEFAULT }
    }

    /// Replaces the defaults that are plain values, so that `--help` shows them too. Those that
    /// depend on other flags or on the volume are worked out by the roles.
    pub(crate) fn set_defaults(self, command: Command) -> Command {
        command.mut_args(|flag| match (self, flag.get_long()) {
            (Self::Doca2 | Self::Doca3, Some("once")) => flag.default_value("true"),
            (_, Some("command-channel-name")) => flag.default_value(self.usual_channel()),
            (Self::Doca3, Some("control-timeout")) => flag.default_value("5s"),
            (Self::Doca3, Some("local-io-region-size")) => flag.default_value("0"),
            _ => flag,
        })
    }
}
