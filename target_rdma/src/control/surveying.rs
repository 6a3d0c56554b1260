//! Looks at each pool now and then, for its free space and for what a killed target has left.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use zcstore_protocol::control::pool::Space;
use zcstore_protocol::control::{Cause, VolumeId};
use zcstore_volume::Problem;

use super::{Message, Target};
use crate::catalog::VolumeKey;

const INTERVAL: Duration = Duration::from_secs(10);
/// A pool that cannot be used is looked at sooner.
const RETRY: Duration = Duration::from_secs(2);

/// What is known of a pool's storage.
#[derive(Default)]
pub struct Survey {
    /// What the last look found, of those that found anything.
    pub space: Option<Space>,
    pub problem: Option<Problem>,
    /// When the last look began, and whether it is still going on.
    last: Option<(Instant, bool)>,
    is_sweeping: bool,
    /// Its volumes, as they were when an NVMe host last asked.
    pub ids: Vec<(String, VolumeId)>,
    /// When the last reading of those began, and whether it is still going on.
    last_reading: Option<(Instant, bool)>,
}

pub enum Finding {
    Space(Result<Space, Problem>),
    Swept,
    Ids(Result<Vec<(String, VolumeId)>, Problem>),
}

impl Target {
    pub(super) fn survey_pools(&mut self) {
        let pools =
            self.catalog.pools().filter_map(|(_, served)| Some((served.key, served.pool.clone()?)));
        for (key, pool) in Vec::from_iter(pools) {
            let now = self.now;
            let survey = &mut self.volume_mut(key).survey;
            match survey.last {
                Some((start, true)) if now - start > INTERVAL && survey.problem.is_none() => {
                    let silent = Problem::new(Cause::TimedOut, "its storage does not answer");
                    self.set_pool_problem(key, Some(silent));
                }
                Some((_, true)) => {}
                Some((start, false))
                    if now - start < if survey.problem.is_some() { RETRY } else { INTERVAL } => {}
                _ => {
                    survey.last = Some((now, true));
                    self.background.run(key.job_group(), move || {
                        Message::Surveyed(key, Finding::Space(pool.storage.space()))
                    });
                }
            }
        }
    }

    /// Whether a pool's ids are as new as they can be since this time. If not, they are being read.
    pub(super) fn read_pool_since(&mut self, key: VolumeKey, since: Instant) -> bool {
        let (now, volume) = (self.now, self.volume_mut(key));
        let Some(pool) = volume.served.pool.clone().filter(|_| volume.problem().is_none()) else {
            return true;
        };
        match volume.survey.last_reading {
            Some((_, true)) => return false,
            Some((start, false)) if start >= since => return true,
            _ => volume.survey.last_reading = Some((now, true)),
        }
        self.background
            .run(key.job_group(), move || Message::Surveyed(key, Finding::Ids(pool.storage.ids())));
        false
    }

    pub(super) fn on_surveyed(&mut self, key: VolumeKey, finding: Finding) {
        let Some(volume) = self.volumes.get_mut(&key) else { return };
        let (survey, pool) = (&mut volume.survey, volume.served.pool.clone());
        let space = match finding {
            Finding::Space(space) => space,
            Finding::Swept => return survey.is_sweeping = false,
            Finding::Ids(ids) => {
                survey.last_reading = survey.last_reading.map(|(start, _)| (start, false));
                survey.ids = ids.unwrap_or_else(|_| std::mem::take(&mut survey.ids));
                return;
            }
        };
        survey.last = survey.last.map(|(start, _)| (start, false));
        survey.space = space.as_ref().ok().copied().or(survey.space);
        if let Some(pool) = pool.filter(|_| space.is_ok())
            && !std::mem::replace(&mut survey.is_sweeping, true)
        {
            self.background.run(key.job_group(), move || {
                if let Err(problem) = pool.storage.sweep() {
                    log::debug!("a pool's strays stay for now: {}", problem.why);
                }
                Message::Surveyed(key, Finding::Swept)
            });
        }
        self.set_pool_problem(key, space.err());
        self.report_health();
    }

    fn set_pool_problem(&mut self, key: VolumeKey, problem: Option<Problem>) {
        let is_news =
            std::mem::replace(&mut self.volume_mut(key).survey.problem, problem.clone()) != problem;
        match (
            self.catalog.pools().find(|(_, served)| served.key == key).filter(|_| is_news),
            problem,
        ) {
            (Some((name, _)), Some(problem)) => {
                log::error!("pool '{name}' is unavailable: {}", problem.why)
            }
            (Some((name, _)), None) => log::info!("pool '{name}' is available again"),
            (None, _) => {}
        }
    }

    /// A pool that has yet to be looked at is left out, so that it does not seem to be down.
    pub(super) fn pool_spaces(&self) -> BTreeMap<String, Option<Space>> {
        let known = self.catalog.pools().filter_map(|(name, served)| {
            let volume = &self.volumes[&served.key];
            let space = if volume.problem().is_some() { None } else { Some(volume.survey.space?) };
            Some((name.into(), space))
        });
        known.collect()
    }
}
