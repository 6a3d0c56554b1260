//! The real gates in virtual time, in front of a device that serves one request at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use zcstore_protocol::Operation::{self, Read, Write};

use super::model::{Cost, LARGE_BYTES, Nanos, Point};
use super::*;

const MS: Nanos = 1_000_000;
const SECOND: Nanos = 1000 * MS;
const SMALL: (Operation, u32) = (Read, 4096);
const LARGE: (Operation, u32) = (Write, LARGE_BYTES);

/// A small read costs 10 us, and a large write 100.
fn model() -> Model {
    let point = |it: f64| Point { window_us: it, p95_latency_us: it + 20.0, load_percent: 100.0 };
    let (read, write) = (Cost::fit(9_999.0, 50_000.0), Cost::fit(20_000.0, 99_999.0));
    Model { read, write, curve: [100.0, 200.0, 800.0].map(point).into() }
}

fn weighted(weight: u64) -> Policy {
    Policy { slo: None, weight, cap: None }
}

fn reserved(iops: u64, p95_latency_us: u64) -> Policy {
    let slo = Slo { iops, read_percent: 100, request_bytes: 4096, p95_latency_us, burst_ms: 100 };
    Policy { slo: Some(slo), ..weighted(1) }
}

#[derive(Clone, Copy)]
enum Load {
    Depth(usize),
    Every(Nanos),
    /// Its requests pass, and their payload never comes.
    Stalled,
    /// Its requests reach a volume that never finishes them.
    Stuck,
}

struct Queue {
    gate: Gate,
    request: (Operation, u32),
    load: Load,
    /// When each request arrived.
    waiting: VecDeque<Nanos>,
    arrived: u64,
    in_device: usize,
    latencies: Vec<Nanos>,
}

struct World {
    epoch: Instant,
    shares: Vec<Share>,
    queues: Vec<Queue>,
    /// When each request will be done, whose it is, and when it arrived.
    device: VecDeque<(Nanos, usize, Nanos)>,
    now: Nanos,
}

impl World {
    fn new(policies: &[Policy]) -> Self {
        let epoch = Instant::now();
        let shares = Device::divide(model(), policies, 1, epoch).unwrap();
        Self { epoch, shares, queues: Vec::new(), device: VecDeque::new(), now: 0 }
    }

    fn open(&mut self, tenant: usize, request: (Operation, u32), load: Load) {
        let (waiting, arrived, in_device, latencies) = Default::default();
        let gate = Gate::new(self.shares[tenant].clone());
        self.queues.push(Queue { gate, request, load, waiting, arrived, in_device, latencies });
    }

    /// Returns how many requests each queue completed. Queues are polled in an order that changes,
    /// as on several threads.
    fn run(&mut self, duration: Nanos, step: Nanos) -> Vec<usize> {
        let mut rng = fastrand::Rng::with_seed(7420);
        let (start, mut order) = (self.now, Vec::from_iter(0..self.queues.len()));
        self.queues.iter_mut().for_each(|it| (it.latencies, it.arrived) = Default::default());
        while self.now < start + duration {
            self.now += step;
            while let Some((done, index, arrived)) = self.device.pop_front_if(|it| it.0 <= self.now)
            {
                let queue = &mut self.queues[index];
                queue.gate.finish(queue.request.0, queue.request.1);
                queue.in_device -= 1;
                queue.latencies.push(done - arrived);
            }
            rng.shuffle(&mut order);
            order.iter().for_each(|&index| self.poll(index, start));
        }
        self.queues.iter().map(|it| it.latencies.len()).collect()
    }

    fn poll(&mut self, index: usize, start: Nanos) {
        let (queue, now) = (&mut self.queues[index], self.epoch + Duration::from_nanos(self.now));
        let held = queue.waiting.len() + queue.in_device;
        let new = match queue.load {
            Load::Depth(depth) => depth - held,
            Load::Stalled | Load::Stuck => 64 - held,
            Load::Every(interval) => ((self.now - start) / interval - queue.arrived) as usize,
        };
        queue.arrived += new as u64;
        queue.waiting.extend(std::iter::repeat_n(self.now, new));
        let is_stalled = matches!(queue.load, Load::Stalled | Load::Stuck);
        queue.gate.settle(now, matches!(queue.load, Load::Stalled));
        let passed =
            queue.gate.pass(now, queue.waiting.len(), |_| queue.request, Flow::Clear).passed;
        queue.in_device += passed;
        let cost = self.shares[0].device.model.cost(queue.request.0, queue.request.1);
        for arrived in queue.waiting.drain(..passed).filter(|_| !is_stalled) {
            let free = self.device.back().map_or(self.now, |it| it.0.max(self.now));
            self.device.push_back((free + cost, index, arrived));
        }
    }
}

#[track_caller]
fn assert_near(found: &[usize], expected: &[usize], percent: usize) {
    let is_near =
        |(found, expected): (&usize, &usize)| found.abs_diff(*expected) * 100 <= expected * percent;
    assert!(found.iter().zip(expected).all(is_near), "{found:?}, not {expected:?}");
}

#[test]
fn a_reservation_is_met_beside_a_flood_which_gets_the_rest() {
    let mut world = World::new(&[reserved(20_000, 500), weighted(1)]);
    world.open(0, SMALL, Load::Every(50_000));
    (0..4).for_each(|_| world.open(1, LARGE, Load::Depth(64)));
    assert_near(&world.run(SECOND, 10_000), &[20_000, 2000, 2000, 2000, 2000], 1);
    assert!(world.queues[0].latencies.iter().all(|&latency| latency <= 250_000));

    world.queues[0].load = Load::Every(Nanos::MAX);
    assert_near(&world.run(SECOND, 10_000)[1..], &[2500; 4], 1);
}

#[test]
fn a_greedy_reserved_tenant_gets_its_rate_over_all_its_queues_and_one_burst() {
    let mut world = World::new(&[reserved(16_000, 500), weighted(1)]);
    world.run(10 * SECOND, SECOND);
    (0..2).for_each(|_| world.open(0, SMALL, Load::Depth(8)));
    world.open(1, LARGE, Load::Depth(64));
    assert_near(&world.run(SECOND, 10_000), &[9350, 9350, 8130], 1);
    assert_near(&world.run(SECOND, 10_000), &[8500, 8500, 8300], 1);
}

#[test]
fn shares_follow_weights_whatever_the_size_depth_or_number_of_queues() {
    let mut world = World::new(&[100, 200, 400].map(weighted));
    (0..5).for_each(|_| world.open(0, LARGE, Load::Depth(256)));
    world.open(1, (Write, 4096), Load::Depth(64));
    world.open(2, SMALL, Load::Depth(64));
    assert_near(&world.run(7 * SECOND / 10, 10_000), &[200, 200, 200, 200, 200, 10_000, 40_000], 3);
}

#[test]
fn what_a_light_tenant_leaves_goes_to_the_others_and_it_cannot_hoard() {
    let mut world = World::new(&[1, 9].map(weighted));
    world.open(0, LARGE, Load::Depth(64));
    world.open(1, SMALL, Load::Every(MS));
    assert_near(&world.run(SECOND, 10_000), &[9900, 1000], 1);
    world.queues[1].load = Load::Depth(256);
    assert_near(&world.run(SECOND, 10_000), &[980, 90_200], 2);
}

#[test]
fn neither_a_huge_request_nor_a_tiny_weight_starves() {
    let mut world = World::new(&[1, 1000].map(weighted));
    world.open(0, (Write, 16 << 20), Load::Depth(1));
    world.open(1, LARGE, Load::Depth(64));
    assert!(world.run(25 * SECOND, 100_000)[0] >= 2);
}

#[test]
fn many_tenants_get_equal_shares() {
    let mut world = World::new(&vec![weighted(1); 2200]);
    (2000..2200).for_each(|tenant| world.open(tenant, LARGE, Load::Depth(2 + tenant % 7)));
    assert_near(&world.run(SECOND, 100_000), &[50; 200], 6);
}

/// 100 tenants of weight 1 that read at depth 8, and one more.
fn crowd_and(other: Policy, load: Load) -> World {
    let mut world = World::new(&[vec![weighted(1); 100], vec![other]].concat());
    (0..100).for_each(|tenant| world.open(tenant, SMALL, Load::Depth(8)));
    world.open(100, SMALL, load);
    world
}

#[test]
fn many_waiting_tenants_widen_the_window_and_keep_their_shares() {
    let mut world = crowd_and(weighted(1), Load::Depth(64));
    world.run(100 * MS, 20_000);
    assert_near(&world.run(SECOND, 20_000), &[990; 101], 6);
    assert_near(&[world.device.len()], &[320], 1);
}

#[test]
fn the_window_stays_narrow_for_a_heavy_or_a_reserved_tenant() {
    let mut world = crowd_and(weighted(100), Load::Depth(64));
    world.run(100 * MS, 20_000);
    assert_near(&[world.device.len()], &[80], 1);

    let mut world = crowd_and(reserved(1000, 300), Load::Every(MS));
    world.run(100 * MS, 20_000);
    assert!(world.queues[100].latencies.iter().max().is_some_and(|&it| it <= 300_000));
}

#[test]
fn low_rates_do_not_drift() {
    let mut world = World::new(&[Policy { cap: Some(cap(3)), ..weighted(1) }, reserved(16, 500)]);
    (0..2).for_each(|tenant| world.open(tenant, SMALL, Load::Depth(4)));
    let completed = world.run(1000 * SECOND, 7 * MS);
    assert!(
        completed[0].abs_diff(3000) <= 1 && completed[1].abs_diff(17_000) <= 1,
        "{completed:?}"
    );
}

#[test]
fn a_stalled_or_closed_queue_holds_up_nobody() {
    let mut world = World::new(&[1, 1].map(weighted));
    world.open(0, LARGE, Load::Stalled);
    world.run(MS, 10_000);
    world.open(1, LARGE, Load::Depth(8));
    assert_near(&world.run(SECOND, 10_000), &[0, 9800], 1);

    let mut world = World::new(&[1, 1].map(weighted));
    world.open(0, LARGE, Load::Stalled);
    world.run(MS, 10_000);
    world.queues.clear();
    world.open(1, LARGE, Load::Depth(8));
    assert_near(&world.run(20 * MS, 10_000), &[200], 1);
}

#[test]
fn a_stuck_volume_gives_its_window_back_after_a_second() {
    let mut world = World::new(&[1, 1].map(weighted));
    world.open(0, LARGE, Load::Stuck);
    world.run(MS, 10_000);
    world.open(1, LARGE, Load::Depth(8));
    assert_eq!(world.run(900 * MS, 10_000), [0, 0]);
    assert_near(&world.run(1100 * MS, 10_000), &[0, 10_000], 1);
}

#[test]
fn an_objective_that_cannot_be_met_is_refused_with_an_offer_that_can() {
    let refusal = |policies: &[Policy]| {
        Device::divide(model(), policies, 1, Instant::now())
            .err()
            .map(|it| (it.policy, it.key, it.offer))
    };
    let (policy, key, offer) = refusal(&[weighted(1), reserved(1, 119)]).unwrap();
    assert_eq!((policy, key, offer.ends_with(" 120")), (1, "p95_latency_us", true));
    let (policy, key, offer) = refusal(&[reserved(50_000, 120), reserved(50_000, 500)]).unwrap();
    assert_eq!((policy, key), (1, "iops"));
    let most = offer.split(' ').find_map(|word| word.parse().ok()).unwrap();
    assert_near(&[most as usize], &[34_705], 1);
    assert_eq!(refusal(&[reserved(50_000, 120), reserved(most, 500)]), None);
}
