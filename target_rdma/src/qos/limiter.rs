//! A volume's own limits. They hold for all its queues together, whatever their tenants' shares.

use std::sync::Arc;
use std::time::{Duration, Instant};

use zcstore_protocol::Operation;
use zcstore_protocol::control::pool::Limits;

use super::bucket::Bucket;
use super::shares::CAP_BURST;

#[derive(Debug)]
pub struct VolumeRates {
    pub limits: Limits,
    requests: Option<Bucket>,
    bytes: Option<Bucket>,
    epoch: Instant,
}

impl VolumeRates {
    /// There are none if nothing is limited.
    pub fn new(limits: Limits, now: Instant) -> Option<Arc<Self>> {
        let bucket = |rate: u64| (rate > 0).then(|| Bucket::new(rate as f64, CAP_BURST));
        let (requests, bytes) = (bucket(limits.iops), bucket(limits.bandwidth));
        (limits != Limits::default())
            .then(|| Arc::new(Self { limits, requests, bytes, epoch: now }))
    }

    /// When a request may start.
    fn book(&self, (operation, length): (Operation, u32), now: Instant) -> Instant {
        let now = (now - self.epoch).as_nanos() as u64;
        let reserve =
            |bucket: Option<&Bucket>, units| bucket.map_or(0, |bucket| bucket.reserve(units, now));
        let bytes = self.bytes.as_ref().filter(|_| operation.has_payload());
        self.epoch
            + Duration::from_nanos(
                reserve(self.requests.as_ref(), 1).max(reserve(bytes, length.into())),
            )
    }
}

/// One queue's way through them. Its requests pass in order.
pub struct Limiter {
    rates: Arc<VolumeRates>,
    /// When the first one that waits may go.
    pub booked: Option<Instant>,
}

impl Limiter {
    pub fn new(rates: Arc<VolumeRates>) -> Self {
        Self { rates, booked: None }
    }

    /// How many of the requests that wait may go now, given each one's operation and length.
    pub fn pass(&mut self, now: Instant, waiting: impl Iterator<Item = (Operation, u32)>) -> usize {
        let may_go = |&request: &(Operation, u32)| {
            let due = self.booked.take().unwrap_or_else(|| self.rates.book(request, now));
            self.booked = Some(due).filter(|&due| due > now);
            self.booked.is_none()
        };
        waiting.take_while(may_go).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What two queues get through together in a second, if they always have more.
    fn passed(limits: Limits, request: (Operation, u32)) -> usize {
        let start = Instant::now();
        let rates = VolumeRates::new(limits, start).unwrap();
        let mut queues = [rates.clone(), rates].map(Limiter::new);
        let round = |millis| {
            let now = start + Duration::from_millis(millis);
            queues.iter_mut().map(|queue| queue.pass(now, [request; 8].into_iter())).sum::<usize>()
        };
        (0..1000).map(round).sum()
    }

    #[test]
    fn the_stricter_limit_holds_for_all_queues_together() {
        let limits = Limits { iops: 500, bandwidth: 100 << 20 };
        assert_eq!(passed(limits, (Operation::Read, 4096)), 500);
        assert_eq!(passed(limits, (Operation::Write, 1 << 20)), 100);
        assert_eq!(passed(limits, (Operation::Discard, 1 << 30)), 500);
    }
}
