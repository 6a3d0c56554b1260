//! A guest's writes wait for room.

use std::fs;

use zcstore_harness::{FileSystem, Wire, noise, wait_for};

use crate::host::Host;
use crate::vm::{DATA, Export, IO_ERROR, OK, Vm, WRITE};

const BYTES: usize = 2 << 20;

/// An export, and its guest with a write that cannot fit.
fn overfill(disk: &FileSystem, flags: &str) -> (Export, Vm) {
    let volume = format!("--capacity 8M --backing-file {}/disk.img", disk.path.display());
    let export = Export::new(Wire::Tcp.direct(), &volume, flags);
    let mut vm = Vm::boot(&export);
    vm.write(0, &[1; 4096]);
    fs::write(disk.path.join("ballast"), vec![1; 16 << 20]).unwrap_err();
    vm.ram.write(DATA + 4096, &noise(1, BYTES));
    vm.queue.submit(WRITE, 4 << 20, &[(DATA + 4096, BYTES as u32)]);
    vm.queue.publish();
    (export, vm)
}

#[test]
#[ignore = "needs root and loop devices"]
fn as_root_a_full_disk_holds_writes_even_through_a_migration_unless_a_flag_says_otherwise() {
    for migrates in [false, true] {
        let disk = FileSystem::new("ext4", 16 << 20);
        let (export, mut vm) = overfill(&disk, if migrates { "--migratable" } else { "" });
        let shows = |value| {
            wait_for("the gauge", || {
                (export.process.metric("zcstore_export_waiting_for_space") == Some(value))
                    .then_some(())
            })
        };
        assert!(export.process.logs("storage is full").contains("ERROR"));
        shows(1.0);
        assert_eq!(vm.read(0, 4096), [1; 4096]);
        let destination = migrates.then(|| Host::new(export.rig.servers.relay.client_flags()));
        if let Some(destination) = &destination {
            vm = vm.save().restore(destination);
            destination.export.logs("storage is full");
        }
        assert!(!vm.queue.has_answer());

        fs::remove_file(disk.path.join("ballast")).unwrap();
        assert_eq!(u32::from(vm.queue.wait().status), OK);
        assert!(vm.read(4 << 20, BYTES) == noise(1, BYTES));
        shows(0.0);
        assert_eq!(export.counter("errors"), 0);
    }
    let disk = FileSystem::new("ext4", 16 << 20);
    let (_export, mut vm) = overfill(&disk, "--when-full fail");
    assert_eq!(u32::from(vm.queue.wait().status), IO_ERROR);
}
