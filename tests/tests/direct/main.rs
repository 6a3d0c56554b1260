//! What only a direct client has: its own thread drives the fabric, and it holds its own link.
//! What it shares with a relay's clients is in the other suites, which run both ways.

#![expect(clippy::unwrap_used, reason = "these functions are tests, or parts of them")]

mod event_loop;
mod lost_client;
mod rig;
mod threads;
mod unpolled;
