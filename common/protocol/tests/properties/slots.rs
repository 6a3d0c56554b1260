use std::collections::BTreeMap;

use proptest::prelude::*;
use zcstore_protocol::{Depth, SlotTable, Tag};

const DEPTH: u16 = 4;

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_request_leaves_the_table_exactly_once(
        steps in prop::collection::vec((any::<bool>(), 0..DEPTH + 2, 0..2u16), 0..200),
    ) {
        let mut table = SlotTable::new(Depth::new(DEPTH.into()).unwrap());
        let mut model = BTreeMap::new();
        for (step, (is_request, slot, generation)) in steps.into_iter().enumerate() {
            let tag = Tag { slot, generation };
            if is_request {
                let free = slot < DEPTH && !model.contains_key(&slot);
                prop_assert_eq!(table.begin(tag, step).is_ok(), free);
                if free {
                    model.insert(slot, (generation, step));
                }
            } else {
                let held = model.get(&slot).filter(|held| held.0 == generation).map(|held| held.1);
                prop_assert_eq!(table.get_mut(tag).ok().copied(), held);
                prop_assert_eq!(table.finish(tag).ok(), held);
                if held.is_some() {
                    model.remove(&slot);
                }
            }
            prop_assert_eq!(table.in_flight(), model.len());
        }
        prop_assert!(table.abandon().eq(model.values().map(|held| held.1)));
        prop_assert_eq!(table.in_flight(), 0);
    }
}
