//! What the DOCA SDK says of this machine.

use std::fmt::{self, Write};

use zcstore_cli::doca::sdk::{self, Device, Job};

/// Every role's device can do RDMA; `describe` says which roles each is for.
pub fn obstacle(wanted: Option<&str>) -> Option<String> {
    let usable = match wanted {
        Some(wanted) => Device::open(wanted, Job::Rdma).map(|_| true),
        None => sdk::devices().map(|all| all.iter().any(|it| it.lacks(Job::Rdma).is_empty())),
    };
    match usable {
        Ok(true) => None,
        Ok(false) => {
            Some("no device: the SDK lists none with RDMA; try `sudo modprobe mlx5_ib`".into())
        }
        Err(error) => Some(error.to_string()),
    }
}

pub fn describe(report: &mut String) -> fmt::Result {
    writeln!(report, "DOCA devices (SDK {})", sdk::runtime_version())?;
    for device in sdk::devices().unwrap_or_default() {
        writeln!(report, "  {device}")?;
        for (job, role) in
            [(Job::Client, "an initiator"), (Job::Server, "a relay"), (Job::Rdma, "a target")]
        {
            if let lacks @ [_, ..] = &device.lacks(job)[..] {
                writeln!(report, "    for {role} it lacks {}", lacks.join(", "))?;
            }
        }
        if let Ok(representors) =
            Device::open(device.name(), Job::Server).and_then(|it| it.representors())
        {
            writeln!(report, "    representors: {}", representors.join(", "))?;
        }
    }
    Ok(())
}
