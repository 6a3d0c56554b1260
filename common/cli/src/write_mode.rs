//! The flag with which a relay or a direct client chooses how writes travel.

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use zcstore_transport::WriteMode;

/// Whether writes are pushed or pulled.
#[derive(Args, Debug)]
pub struct WriteModeFlag {
    /// How a write's data reaches the target: sent with the request (push), fetched by the target
    /// (pull), or whichever is faster (auto)
    ///
    /// A pushed write saves a round trip, but costs a copy at the target. With auto on verbs, each
    /// queue times both ways as it runs, and uses the faster. With auto on tcp, short writes are
    /// pushed. The shm transport ignores this flag, and doca cannot push.
    #[arg(long, value_name = "MODE", default_value = "auto", value_parser = write_mode())]
    pub write_mode: WriteMode,
}

fn write_mode() -> impl TypedValueParser<Value = WriteMode> {
    PossibleValuesParser::new(["auto", "pull", "push"]).map(|name| match name.as_str() {
        "pull" => WriteMode::Pull,
        "push" => WriteMode::Push,
        _ => WriteMode::Auto,
    })
}
