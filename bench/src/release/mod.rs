//! Today's programs against an earlier release's. Each run of today's lies between two runs of the
//! release, and the difference between those two shows how much of a change is only noise.

mod figures;
mod verdict;

use std::path::Path;

use anyhow::{Result, ensure};
use zcstore_harness::Programs;

use self::figures::Figure;
use self::verdict::{Comparison, Row, Table};
use crate::peers::Missing;
use crate::rig::Rig;

const PROGRAMS: [&str; 4] = ["target_rdma", "comch_to_rdma", "initiator_comch", "zcstore"];

pub fn run(rig: &mut Rig, against: &Path, folder: &Path, as_json: bool) -> Result<()> {
    let old = Programs::In(std::path::absolute(against)?);
    // This also has cargo build today's, which must not happen between two runs.
    for path in
        [&old, &Programs::Current].into_iter().flat_map(|it| PROGRAMS.map(|name| it.path(name)))
    {
        ensure!(
            path.is_file(),
            "there is no {}; `tests/scripts/releases --build` prints a folder for --against",
            path.display()
        );
    }
    let image = figures::Image::new(folder);
    let mut figures = figures::headlines(&image);
    figures.retain(|figure| rig.wants(&figure.name));
    ensure!(!figures.is_empty(), "--only matches no figure");

    let mut rows = Vec::new();
    for figure in figures {
        eprintln!("{}", figure.name);
        let (comparison, missing) = match compare(rig, &old, &figure) {
            Err(error) if error.is::<Missing>() => (None, Some(error.to_string())),
            comparison => (Some(comparison?), None),
        };
        rows.push(Row { measure: figure.name, unit: figure.unit.name(), comparison, missing });
    }
    match as_json {
        true => println!("{}", serde_json::to_string_pretty(&rows)?),
        false => print!("{}", Table(&rows)),
    }
    let measured = Vec::from_iter(rows.iter().filter_map(|row| row.comparison.as_ref()));
    let fallen = measured.iter().filter(|it| it.has_fallen).count();
    ensure!(!measured.is_empty(), "no figure could be measured");
    ensure!(fallen == 0, "{fallen} of {} figures fell by more than the spread", measured.len());
    Ok(())
}

fn compare(rig: &mut Rig, release: &Programs, figure: &Figure) -> Result<Comparison> {
    let rounds = rig.rounds;
    let mut run = |programs: &Programs| {
        rig.programs = programs.clone();
        (figure.run)(rig)
    };
    let (mut old, mut new) = (vec![run(release)?], Vec::new());
    for _ in 0..rounds {
        new.push(run(&Programs::Current)?);
        old.push(run(release)?);
    }
    Ok(Comparison::new(old, new, figure.unit))
}
