//! What the DOCA SDK says of this machine.

use std::fmt::{self, Write};

use zcstore_cli::doca::sdk::{self, Device, DeviceRole};

/// `describe` says which roles each device is for.
pub fn obstacle(wanted: Option<&str>) -> Option<String> {
    let usable = match wanted {
        Some(wanted) => {
            let for_role = |role| Device::open(wanted, role);
            for_role(DeviceRole::Client)
                .or_else(|_| for_role(DeviceRole::Server))
                .or_else(|_| for_role(DeviceRole::Rdma))
                .map(|_| true)
        }
        None => sdk::devices().map(|all| {
            all.iter().any(|it| DeviceRole::ALL.iter().any(|&role| it.lacks(role).is_empty()))
        }),
    };
    match usable {
        Ok(true) => None,
        Ok(false) => Some(
            "no device: the SDK lists none with Comch or RDMA; try `sudo modprobe mlx5_ib`".into(),
        ),
        Err(error) => Some(error.to_string()),
    }
}

pub fn describe(report: &mut String) -> fmt::Result {
    writeln!(report, "DOCA devices (SDK {})", sdk::runtime_version())?;
    for device in sdk::devices().unwrap_or_default() {
        writeln!(report, "  {device}")?;
        for line in device.capabilities().to_string().lines() {
            writeln!(report, "    {line}")?;
        }
        for role in DeviceRole::ALL {
            if let lacks @ [_, ..] = &device.lacks(role)[..] {
                writeln!(report, "    for {} it lacks {}", role.name(), lacks.join(", "))?;
            }
        }
        if let Ok(representors) =
            Device::open(device.name(), DeviceRole::Server).and_then(|it| it.representors())
        {
            writeln!(report, "    representors: {}", representors.join(", "))?;
        }
    }
    Ok(())
}
