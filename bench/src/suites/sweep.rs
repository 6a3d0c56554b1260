//! A direct client on `tcp` against SPDK's initiator and target, at many depths and sizes.

use anyhow::Result;
use rustix::process::Signal;
use zcstore_cli::units::format_size;
use zcstore_harness::Wire;

use crate::load::{Kind, Load, Mix, READ};
use crate::peers::Missing;
use crate::peers::spdk::nvmf::{self, Fabric, Target};
use crate::report::{Cell, Row, Samples};
use crate::rig::Rig;
use crate::servers::{Servers, Setup};

const MIXES: [Mix; 3] = [Mix::Only(Kind::Read), Mix::Only(Kind::Write), Mix::Mixed];
const SIZES: [usize; 5] = [512, 4 << 10, 16 << 10, 128 << 10, 1 << 20];
const DEPTHS: [usize; 5] = [1, 4, 16, 64, 256];
const UNIT: &str = "k IOPS";

struct Point {
    load: Load<Mix>,
    ours: Samples,
    theirs: Samples,
}

pub fn run(rig: &mut Rig) -> Result<()> {
    for bytes in SIZES {
        let loads = MIXES.into_iter().flat_map(|kind| {
            DEPTHS.map(|depth| Load { kind, depth, bytes, capacity: READ.capacity })
        });
        let mut points =
            Vec::from_iter(loads.filter(|&load| rig.wants(&measure(load))).map(|load| Point {
                load,
                ours: Samples::default(),
                theirs: Samples::default(),
            }));
        let loads = points.iter().map(|point| point.load);
        let Some(deepest) = loads.max_by_key(|load| load.depth) else { continue };
        let peer = nvmf::name(Fabric::Tcp, deepest);
        eprintln!("sweep {}, against {peer}", format_size(bytes as u64));
        match (0..rig.rounds).try_for_each(|_| round(rig, deepest, &mut points)) {
            Err(error) if error.is::<Missing>() => {
                rig.add(Row::missing("sweep", UNIT, Samples::default(), &peer, error));
                return Ok(());
            }
            outcome => outcome?,
        }
        rig.rows.extend(points.into_iter().map(|Point { load, ours, theirs }| {
            Row::new(&measure(load), UNIT, ours, Some((&peer, theirs))).in_grid(Cell {
                grid: "Rate to SPDK's",
                line: line(load),
                column: format!("depth {}", load.depth),
            })
        }));
    }
    Ok(())
}

fn line(load: Load<Mix>) -> String {
    format!("sweep {} {}", format_size(load.bytes as u64), load.kind.name())
}

fn measure(load: Load<Mix>) -> String {
    format!("{}, depth {}", line(load), load.depth)
}

/// One start of each side's target serves all the points of a size.
fn round(rig: &Rig, deepest: Load<Mix>, points: &mut [Point]) -> Result<()> {
    let spdk = Target::start(rig, Fabric::Tcp, deepest)?;
    let servers = Servers::start(rig, Setup::direct(Wire::Tcp), deepest)?;
    for Point { load, ours, theirs } in points {
        theirs.0.push(spdk.measure(rig, *load)?.iops / 1e3);
        // It would spin on the target's core. Ours sleeps when it has no client.
        spdk.process().freeze();
        ours.0.push(servers.iops(rig, *load)? / 1e3);
        spdk.process().signal(Signal::CONT);
    }
    Ok(())
}
