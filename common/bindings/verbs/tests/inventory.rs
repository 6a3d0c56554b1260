//! Device discovery, on a made-up sysfs with hardware that the test machine lacks.

#![expect(clippy::unwrap_used, reason = "helpers of tests")]

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;
use zcstore_verbs::Unusable;
use zcstore_verbs::inventory::{GidKind, Inventory};

const ZEROS: &str = "0000:0000:0000:0000:0000:0000:0000:0000";

/// `mlx4_0` is InfiniBand with its first port down; `mlx5_0` is RoCE with gaps in its table.
fn sysfs() -> (TempDir, Inventory) {
    let root = tempfile::tempdir().unwrap();
    let write = |path: &str, text: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    };
    let port = |port: &str, state, layer, gids: &[(u8, &str, &str)]| {
        let folder = format!("class/infiniband/{port}");
        write(&format!("{folder}/state"), state);
        write(&format!("{folder}/link_layer"), layer);
        for (index, address, kind) in gids {
            write(&format!("{folder}/gids/{index}"), address);
            write(&format!("{folder}/gid_attrs/types/{index}"), kind);
        }
    };
    port("mlx4_0/ports/1", "2: INIT", "InfiniBand", &[]);
    let gids = [(0, "fe80::2:c903:1:2", "IB/RoCE v1"), (1, "fe80::", "")];
    port("mlx4_0/ports/2", "4: ACTIVE", "InfiniBand", &gids);
    let gids = [(0, "fe80::1", "IB/RoCE v1"), (1, ZEROS, ""), (200, "::ffff:c000:0201", "RoCE v2")];
    port("mlx5_0/ports/1", "4: ACTIVE", "Ethernet", &gids);
    write("class/infiniband/mlx5_0/ports/1/gid_attrs/ndevs/200", "ens1.100");
    port("irdma0/ports/1", "4: ACTIVE", "Ethernet", &[(0, "3cfd:feaa:bb00::", "")]);
    write("class/infiniband/irdma0/node_type", "4: RNIC");
    port("bare0/ports/1", "4: ACTIVE", "Ethernet", &[]);
    for (index, key) in ["0x7fff", "0x0000", "0x0012", "0x8012"].iter().enumerate() {
        write(&format!("class/infiniband/mlx4_0/ports/2/pkeys/{index}"), key);
    }
    write("pci/0000:3b:00.0/numa_node", "1");
    write("pci/0000:3b:00.0/net/ens1/dev_port", "0");
    let device = root.path().join("class/infiniband/mlx5_0/device");
    symlink(root.path().join("pci/0000:3b:00.0"), device).unwrap();
    write("devices/system/cpu/cpu0/node0/x", "");
    write("devices/system/cpu/cpu1/node1/x", "");
    let inventory = Inventory::at(root.path());
    (root, inventory)
}

#[test]
fn a_device_is_found_by_name_interface_or_address() {
    let (_root, inventory) = sysfs();
    for wanted in ["mlx5_0", "ens1", "ens1.100", "3b:00.0", "0000:3B:00.0"] {
        assert_eq!(inventory.find(Some(wanted)).unwrap().name, "mlx5_0", "{wanted}");
    }
    assert_eq!(
        inventory.find(Some("b:00.0")).unwrap_err().to_string(),
        "no device matches 'b:00.0'; give --device one of: bare0; irdma0; mlx4_0; \
         mlx5_0 (ens1, ens1.100, 0000:3b:00.0)"
    );
    let empty = tempfile::tempdir().unwrap();
    assert_eq!(Inventory::at(empty.path()).find(None).unwrap_err(), Unusable::NoDevice);
}

#[test]
fn a_device_that_cannot_work_is_passed_over_and_refused() {
    let (_root, inventory) = sysfs();
    assert_eq!(inventory.find(None).unwrap().name, "mlx4_0");
    let find = |name| inventory.find(Some(name)).unwrap();
    assert!(matches!(find("irdma0").check_usable(), Err(Unusable::Iwarp { .. })));
    assert!(matches!(find("bare0").port(None, None), Err(Unusable::NoAddress { .. })));
}

#[test]
fn the_active_port_is_chosen_and_a_named_one_must_be_active() {
    let (_root, inventory) = sysfs();
    let device = inventory.find(Some("mlx4_0")).unwrap();
    let port = device.port(None, None).unwrap();
    assert_eq!((port.number, port.gids.len(), port.is_ethernet), (2, 1, false));
    assert!(device.port(Some(1), None).unwrap_err().to_string().contains("port 1 is INIT"));
    assert!(device.port(Some(3), None).unwrap_err().to_string().contains("from 1 to 2"));
}

#[test]
fn a_sparse_table_is_read_whole_and_a_change_is_noticed() {
    let (root, inventory) = sysfs();
    let mut port = inventory.find(Some("mlx5_0")).unwrap().ports.remove(0);
    let read = port.gids.iter().map(|gid| (gid.index, gid.ip().to_string(), gid.kind));
    assert!(
        read.eq([
            (0, "fe80::1".into(), GidKind::RoceV1),
            (200, "192.0.2.1".into(), GidKind::RoceV2)
        ])
    );

    for (index, address, expected) in [(1, "2001:db8::1", &[0, 1, 200][..]), (200, ZEROS, &[0, 1])]
    {
        let entry = format!("class/infiniband/mlx5_0/ports/1/gids/{index}");
        fs::write(root.path().join(entry), address).unwrap();
        port.scan();
        assert_eq!(port.gids.iter().map(|gid| gid.index).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn only_a_cpu_known_to_be_on_another_node_is_far() {
    let (_root, inventory) = sysfs();
    let far = |name| inventory.far_from(&inventory.find(Some(name)).unwrap(), &[0, 1, 2]);
    assert_eq!((far("mlx5_0"), far("mlx4_0")), (vec![0], vec![]));
}

#[test]
fn a_partition_is_found_by_either_spelling_and_full_membership_wins() {
    let (_root, inventory) = sysfs();
    let port = inventory.find(Some("mlx4_0")).unwrap().ports.remove(1);
    assert_eq!([0xFFFF, 0x12, 0x8012].map(|key| port.pkey_index(key)), [Ok(0), Ok(3), Ok(3)]);
    assert_eq!(port.pkey_index(0x8000), Err(vec![0x7FFF, 0x12, 0x8012]));
}
