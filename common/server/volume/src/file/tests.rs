use std::path::Path;

use zcstore_protocol::Status;

use super::*;

fn open(folder: &Path, sync: fn(&File) -> io::Result<()>) -> FileVolume {
    let (path, capacity) = (folder.join("disk.img"), Some(4096));
    let file =
        FileRequest { path, capacity, is_volatile: true, ..FileRequest::default() }.open().unwrap();
    let state_folder = Some(folder.join("state"));
    FileVolume::new(file, Tuning { state_folder, io_uring: false, sync: Arc::new(sync) }).unwrap()
}

#[test]
fn only_a_failed_sync_gives_the_next_run_another_cache_whichever_store_survives() {
    let failing = |_: &File| Err(ErrorKind::Other.into());
    for lost_store in [None, Some("attribute"), Some("folder")] {
        let folder = tempfile::tempdir().unwrap();
        let run = |sync| {
            let volume = open(folder.path(), sync);
            (volume.identity().lineage.cache, volume.storage.flush())
        };
        let (first, _) = run(File::sync_data);
        assert_eq!(run(failing), (first, Status::IO_ERROR));
        let image = folder.path().join("disk.img");
        let has_attribute = rustix::fs::getxattr(&image, "user.zcstore.lost", &mut [0; 64]).is_ok();
        match lost_store.filter(|_| has_attribute) {
            Some("attribute") => rustix::fs::removexattr(&image, "user.zcstore.lost").unwrap(),
            Some(_) => std::fs::remove_dir_all(folder.path().join("state")).unwrap(),
            None => {}
        }
        let (second, status) = run(File::sync_data);
        assert!(second != first && status == Status::OK);
        assert_eq!(run(failing).0, second);
        assert!(![first, second].contains(&run(File::sync_data).0));
    }
}
