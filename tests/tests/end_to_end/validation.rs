//! `--validate-writes` must fail when the volume does.

use zcstore_harness::{Backend, Deployment, Ended, InjectedFault, Stack, Wire};

const OFFSET: u64 = 5 * 4096;

fn run_against(inject_fault: InjectedFault, count: u32) -> Ended {
    let (stack, volume) = Stack::late(Backend::plain(Wire::Shm));
    volume.inject_fault(OFFSET, inject_fault);
    let flags = format!(
        "--operation write --validate-writes --size 64k --queue-depth 4 --output-format json \
         --run-limit-operation-count {count} --allow-overwrite"
    );
    let ended = Deployment::start_initiator(&stack.channel, &flags).wait().exited(1);
    assert!(ended.json()["errors"].as_u64().unwrap() > 0);
    ended.logged(&format!("at offset {OFFSET}"))
}

/// 16 requests write each block once, so only the closing sweep can find the damage.
const ONE_PASS: u32 = 16;

#[test]
fn a_lost_block_is_caught() {
    run_against(InjectedFault::Lose, ONE_PASS).logged("the block is lost");
}

#[test]
fn a_stale_block_is_caught() {
    run_against(InjectedFault::KeepOld, 10_000).logged("the block is stale");
}

#[test]
fn a_torn_block_is_caught() {
    run_against(InjectedFault::Tear, ONE_PASS).logged("the block is torn").logged("byte 2049");
}

#[test]
fn a_misplaced_block_is_caught() {
    let holds = format!("misplaced: it holds the data of offset {}", OFFSET + 4096);
    run_against(InjectedFault::Misplace, ONE_PASS).logged(&holds);
}

#[test]
fn an_io_error_fails_the_run() {
    run_against(InjectedFault::Fail, ONE_PASS).logged("I/O error on the volume");
}

#[test]
fn the_read_write_strategy_catches_damage() {
    for (inject_fault, verdict) in [
        (InjectedFault::Lose, "the block is lost"),
        (InjectedFault::Tear, "the block is torn"),
        (InjectedFault::Fail, "I/O error on the volume"),
    ] {
        let (stack, volume) = Stack::late(Backend::plain(Wire::Shm));
        volume.inject_fault(OFFSET, inject_fault);
        let flags = "--execution-strategy read_write_data_validity_test --run-limit-operation-count 16 \
                     --allow-overwrite";
        let ended = Deployment::start_initiator(&stack.channel, flags).wait().exited(1);
        ended.logged(&format!("at offset {OFFSET}")).logged(verdict);
    }
}
