//! The fuzz targets' way to the parser of `--tenant`.

use crate::tenants::Tenant;

/// The tenant's name and its channel's, unless it is refused.
pub fn tenant(text: &str) -> Option<[String; 2]> {
    text.parse().ok().map(|it: Tenant| [it.name, it.channel.to_string()])
}
