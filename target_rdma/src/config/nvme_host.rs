//! Checks the `[[nvme_host]]` tables.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use toml::Spanned;
use zcstore_nvme::Nqn;
use zcstore_nvme::auth::KeyKind;
use zcstore_protocol::limits::MAX_TENANTS;

use super::syntax::{self, Mistake};
use super::tenant::CheckedTenant;

/// The settings that name a host's key files, in the order of [`CheckedHost::key_files`].
pub const KEY_SETTINGS: [(&str, KeyKind); 3] = [
    ("tls_key_file", KeyKind::Tls),
    ("dhchap_key_file", KeyKind::Dhchap),
    ("dhchap_ctrl_key_file", KeyKind::Dhchap),
];

pub struct CheckedHost {
    pub nqn: Nqn,
    pub tenant: String,
    pub key_files: [Option<Spanned<PathBuf>>; 3],
    pub open_discovery: bool,
}

impl CheckedHost {
    pub fn title(&self) -> String {
        format!("NVMe host {}", self.nqn)
    }
}

pub fn check(
    written: Vec<syntax::NvmeHost>,
    tenants: &[CheckedTenant],
    folder: &Path,
) -> Result<Vec<CheckedHost>, Mistake> {
    let tenants = BTreeSet::from_iter(tenants.iter().map(|tenant| tenant.name.as_str()));
    let mut names = BTreeSet::new();
    let check = |written: syntax::NvmeHost| {
        let name = written.nqn.clone();
        let host = check_one(written, &tenants, folder)?;
        match names.insert(host.nqn.clone()) {
            false => {
                Err(Mistake::new(&name, "nqn", "there is another [[nvme_host]] with this NQN"))
            }
            true if names.len() > MAX_TENANTS => Err(Mistake::new(
                &name,
                "nqn",
                format_args!("there can be at most {MAX_TENANTS} hosts"),
            )),
            true => Ok(host),
        }
    };
    written.into_iter().map(check).collect()
}

fn check_one(
    written: syntax::NvmeHost,
    tenants: &BTreeSet<&str>,
    folder: &Path,
) -> Result<CheckedHost, Mistake> {
    let syntax::NvmeHost {
        nqn,
        tenant,
        tls_key_file,
        dhchap_key_file,
        dhchap_ctrl_key_file,
        no_auth,
        open_discovery,
    } = written;
    let name = nqn.get_ref().parse().map_err(|rule| Mistake::new(&nqn, "nqn", rule))?;
    let tenant = match tenant {
        None if tenants.contains("") => String::new(),
        None => {
            return Err(Mistake::new(
                &nqn,
                "tenant",
                "this host needs a `tenant`, whose volumes it gets",
            ));
        }
        Some(tenant)
            if !tenant.get_ref().is_empty() && tenants.contains(tenant.get_ref().as_str()) =>
        {
            tenant.into_inner()
        }
        Some(tenant) => {
            let why = format!("there is no [[tenant]] named '{}'", tenant.get_ref().escape_debug());
            return Err(Mistake::new(&tenant, "tenant", why));
        }
    };
    if let (Some(file), None) = (&dhchap_ctrl_key_file, &dhchap_key_file) {
        return Err(Mistake::new(file, "dhchap_ctrl_key_file", "it needs a `dhchap_key_file` too"));
    }
    match (
        no_auth.filter(|no_auth| *no_auth.get_ref()),
        tls_key_file.is_some() || dhchap_key_file.is_some(),
    ) {
        (Some(no_auth), true) => Err(Mistake::new(
            &no_auth,
            "no_auth",
            "this host has a key; leave that or `no_auth` out",
        )),
        (None, false) => Err(Mistake::new(
            &nqn,
            "nqn",
            "this host needs a `tls_key_file` or a `dhchap_key_file`, or `no_auth = true` to serve \
             whoever gives its NQN",
        )),
        _ => {
            let in_folder =
                |file: Spanned<String>| Spanned::new(file.span(), folder.join(file.get_ref()));
            let key_files = [tls_key_file, dhchap_key_file, dhchap_ctrl_key_file]
                .map(|file| file.map(in_folder));
            Ok(CheckedHost { nqn: name, tenant, key_files, open_discovery })
        }
    }
}
