//! From what tenants ask of a device to their shares of it, or to a refusal.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::arbiter::{Arbiter, LaneId};
use super::bucket::Bucket;
use super::model::{LARGE_BYTES, Model, Nanos, Point, Slo};

/// A reservation is this much more than its objective, so that a tenant at exactly its rate can
/// catch up after a hiccup.
const HEADROOM: f64 = 1.0 + 1.0 / 16.0;

/// How much of a device can be reserved. The rest keeps best-effort tenants from starving.
const RESERVABLE: f64 = 0.9;

/// The curve knows nothing of channel and fabric, so a wider window is chosen only if it takes no
/// more than this share of an objective.
const DEVICE_SHARE_OF_LATENCY: f64 = 0.5;

/// What a tenant with `max_iops` can save up: enough for a worker that wakes late.
pub const CAP_BURST: Nanos = 20_000_000;

/// What one tenant asks for.
#[derive(Clone, Debug)]
pub struct Policy {
    pub slo: Option<Slo>,
    pub weight: u64,
    pub cap: Option<Arc<Bucket>>,
}

/// The bucket for a tenant's `max_iops`. Devices that share one must have the same epoch.
pub fn cap(iops: u64) -> Arc<Bucket> {
    Arc::new(Bucket::new(iops as f64, CAP_BURST))
}

/// What tenants compete for: a disk, or the memory.
#[derive(Debug)]
pub struct Device {
    pub(super) model: Model,
    arbiter: Mutex<Arbiter>,
    epoch: Instant,
}

/// A tenant's rights on one device. All its queues there have a clone.
#[derive(Clone, Debug)]
pub struct Share {
    pub(super) device: Arc<Device>,
    pub(super) class: Class,
    /// `max_iops`, over all its devices.
    pub(super) cap: Option<Arc<Bucket>>,
}

impl Share {
    pub fn is_reserved(&self) -> bool {
        matches!(self.class, Class::Reserved { .. })
    }

    /// Whether both are parts of one division of a device.
    pub fn is_same_division(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device)
    }

    /// Goes on spending the reservation of `earlier`, which is for the same objective. A new one
    /// would come with a whole burst saved up.
    pub fn keep_reservation(&mut self, earlier: &Self) {
        if let (Class::Reserved { reservation, .. }, Some(kept)) =
            (&mut self.class, earlier.reservation())
        {
            *reservation = kept.clone();
        }
    }

    pub(super) fn has_same_rates(&self, other: &Self) -> bool {
        let rates =
            |share: &Self| [share.reservation(), share.cap.as_ref()].map(|it| it.map(Arc::as_ptr));
        rates(self) == rates(other)
    }

    fn reservation(&self) -> Option<&Arc<Bucket>> {
        if let Class::Reserved { reservation, .. } = &self.class { Some(reservation) } else { None }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Class {
    Reserved { reservation: Arc<Bucket>, window: Nanos },
    BestEffort(LaneId),
}

/// An objective that cannot be met.
#[derive(Debug, PartialEq, Eq)]
pub struct Unmet {
    /// Whose, by its place among the policies.
    pub policy: usize,
    pub key: &'static str,
    pub offer: String,
}

impl Device {
    /// A share for each of `policies`. The window is as wide as `parallel` times the measured one.
    pub fn divide(
        model: Model,
        policies: &[Policy],
        parallel: usize,
        epoch: Instant,
    ) -> Result<Vec<Share>, Unmet> {
        let points = admit(&model, policies)?;
        let window = |point: &Point| (point.window_us * 1e3).round() as Nanos * parallel as Nanos;
        let mut arbiter = Arbiter::new(model.curve.last().map_or(1, window));
        let least_weight =
            policies.iter().filter(|it| it.slo.is_none()).map(|it| it.weight).min().unwrap_or(1);
        let class = |(policy, point): (&Policy, Option<Point>)| match policy.slo.zip(point) {
            Some((slo, point)) => {
                let reservation =
                    Arc::new(Bucket::new(reserved(&model, &slo), slo.burst_ms * 1_000_000));
                Class::Reserved { reservation, window: window(&point) }
            }
            None => Class::BestEffort(
                arbiter.add_lane(model.write.of(LARGE_BYTES) * policy.weight / least_weight),
            ),
        };
        let classes: Vec<_> = policies.iter().zip(points).map(class).collect();
        let device = Arc::new(Self { model, arbiter: Mutex::new(arbiter), epoch });
        let share = |(class, policy): (Class, &Policy)| Share {
            device: device.clone(),
            class,
            cap: policy.cap.clone(),
        };
        Ok(classes.into_iter().zip(policies).map(share).collect())
    }

    pub(super) fn arbiter(&self) -> MutexGuard<'_, Arbiter> {
        self.arbiter.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(super) fn nanos(&self, now: Instant) -> Nanos {
        (now - self.epoch).as_nanos() as Nanos
    }

    pub(super) fn instant(&self, nanos: Nanos) -> Instant {
        self.epoch + Duration::from_nanos(nanos)
    }
}

/// Cost a second.
fn reserved(model: &Model, slo: &Slo) -> f64 {
    slo.iops as f64 * model.mean_cost(slo) * HEADROOM
}

/// The point of the curve that each objective needs. All must fit under the strictest.
fn admit(model: &Model, policies: &[Policy]) -> Result<Vec<Option<Point>>, Unmet> {
    let (mut points, mut load_percent) = (Vec::new(), f64::MAX);
    for (policy, Policy { slo, .. }) in policies.iter().enumerate() {
        let point = slo.map(|slo| point_for(model, slo.p95_latency_us as f64)).transpose();
        let point = point.map_err(|best| Unmet {
            policy,
            key: "p95_latency_us",
            offer: format!("the lowest that its device can offer is {}", best.ceil()),
        })?;
        load_percent = point.map_or(load_percent, |it| it.load_percent.min(load_percent));
        points.push(point);
    }
    let mut unreserved = RESERVABLE * load_percent * 1e7;
    for (policy, slo) in
        policies.iter().enumerate().filter_map(|(index, it)| Some((index, it.slo?)))
    {
        let most = (unreserved / reserved(model, &Slo { iops: 1, ..slo })) as u64;
        if slo.iops > most {
            let offer = format!(
                "its device can offer {most} at the strictest latency, after the tenants before it"
            );
            return Err(Unmet { policy, key: "iops", offer });
        }
        unreserved -= reserved(model, &slo);
    }
    Ok(points)
}

/// The widest window that keeps this latency, or else the lowest latency that there is.
fn point_for(model: &Model, latency_us: f64) -> Result<Point, f64> {
    let is_comfortable = |it: &&Point| it.p95_latency_us <= latency_us * DEVICE_SHARE_OF_LATENCY;
    let best = model.curve.iter().map(|it| it.p95_latency_us).fold(f64::MAX, f64::min);
    match model.curve.iter().take_while(is_comfortable).last() {
        Some(point) => Ok(*point),
        // A narrower window is never slower, whatever noise the measurement had.
        None => model.curve.first().copied().filter(|_| best <= latency_us).ok_or(best),
    }
}
