//! No acknowledged write is lost when the target is killed.

use zcstore_client::{Access, Completion, Error, Request};
use zcstore_harness::{PATIENCE, Route, Wire, complete};

use crate::rig::{Folder, MIB, Rig};

const KILLS: u64 = 100;
const DEPTH: usize = 32;
const BLOCK: usize = 4096;
const VOLUME: &str = "--backing-file disk.img --capacity 1M";

/// Each write fills a block with a number that no other write has.
#[derive(Clone, Copy, Default)]
struct Block {
    acknowledged: u64,
    /// A write that is in flight, or was when the target died.
    in_doubt: Option<u64>,
}

struct WriteHistory {
    blocks: Vec<Block>,
    writes: u64,
}

impl WriteHistory {
    /// Writes until a random number have been acknowledged, and kills the target among the rest.
    /// Returns how many it left in doubt.
    fn load_and_kill(&mut self, rig: &mut Rig, rng: &mut fastrand::Rng) -> usize {
        let connection = rig.connect(Access::ReadWrite);
        let mut idle = connection.lend(DEPTH, BLOCK).unwrap();
        let mut queue = connection.open_queue(DEPTH).unwrap();
        let (last, mut completions) = (self.writes + rng.u64(40..200), Vec::new());
        loop {
            while let Some(mut buffer) = idle.pop() {
                let mut picks = std::iter::repeat_with(|| rng.usize(..self.blocks.len()));
                let index = picks.find(|&it| self.blocks[it].in_doubt.is_none()).unwrap();
                self.writes += 1;
                self.blocks[index].in_doubt = Some(self.writes);
                buffer.as_chunks_mut().0.fill(self.writes.to_le_bytes());
                let write = Request::write((index * BLOCK) as u64, buffer);
                queue.submit(write.user_data(index as u64)).unwrap();
            }
            if self.writes >= last {
                break;
            }
            assert!(queue.wait(&mut completions, PATIENCE) > 0);
            for completion in completions.drain(..) {
                assert!(self.settle(&completion));
                idle.extend(completion.buffer);
            }
        }
        queue.send();
        rig.restart_target(VOLUME);
        complete(&mut queue).iter().filter(|it| !self.settle(it)).count()
    }

    /// Returns whether the write was acknowledged.
    fn settle(&mut self, completion: &Completion) -> bool {
        let block = &mut self.blocks[completion.user_data as usize];
        match &completion.result {
            Ok(()) => block.acknowledged = block.in_doubt.take().unwrap(),
            Err(error) => assert!(matches!(error, Error::OutcomeUnknown { .. }), "{error}"),
        }
        completion.result.is_ok()
    }

    fn audit(&mut self, contents: &[u8]) {
        for (block, bytes) in self.blocks.iter_mut().zip(contents.chunks(BLOCK)) {
            let (words, _) = bytes.as_chunks();
            let found = u64::from_le_bytes(words[0]);
            assert!(words.iter().all(|word| *word == words[0]), "write {found} is torn");
            let is_right = found == block.acknowledged || Some(found) == block.in_doubt;
            assert!(is_right, "found write {found} in place of {}", block.acknowledged);
            *block = Block { acknowledged: found, in_doubt: None };
        }
    }
}

fn kill_again_and_again(route: Route) {
    let mut rig = Rig::with(route, Folder::new(), VOLUME);
    let mut history = WriteHistory { blocks: vec![Block::default(); MIB / BLOCK], writes: 0 };
    let (mut rng, mut cut_short) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..KILLS {
        cut_short += history.load_and_kill(&mut rig, &mut rng);
        history.audit(&rig.contents());
    }
    println!("{route:?}: {} writes, of which {cut_short} were cut short", history.writes);
    assert!(cut_short > 0, "no kill met a write");
}

#[test]
fn every_acknowledged_write_survives_100_kills() {
    // Side by side, since each mostly waits for its relay to dial again.
    std::thread::scope(|scope| {
        for route in [Wire::Shm.relayed(), Wire::Tcp.relayed(), Wire::Tcp.direct()] {
            scope.spawn(move || kill_again_and_again(route));
        }
    });
}
