//! The real client, relay and target on one thread, in virtual time, under faults that a seed picks.
//!
//! A scenario draws a script of `faults`, and `world` plays it on the back ends in `control`,
//! `fabric` and `volume`. A volume keeps its data in `storage`. A multi-target volume also has a
//! `cluster`, which each target reaches through a `gateway`.

#![expect(clippy::unwrap_used, reason = "a simulation that cannot be built fails its test")]

mod admission;
mod census;
mod cluster;
mod connections;
mod control;
mod disks;
mod fabric;
mod faults;
mod gateway;
mod hand_over;
mod idle_buffer;
mod nvme;
mod queue;
mod resources;
mod seeds;
mod sequences;
mod servers;
mod storage;
mod timeline;
mod volume;
mod wire;
mod world;

use std::time::Duration;

use timeline::ms;

const IO_TIMEOUT: Duration = ms(240);
const CONTROL_TIMEOUT: Duration = ms(600);
/// Random faults begin within this time.
const FAULT_PERIOD: Duration = ms(1500);
