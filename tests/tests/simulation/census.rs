//! Records which kinds of event a run has had. The checks prove nothing about one that never occurs.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Debug;

use crate::timeline::note;

thread_local! {
    static SEEN: RefCell<BTreeSet<String>> = RefCell::default();
}

/// Declares an enum together with the names of its variants, so that a check misses none.
macro_rules! events {
    ($(#[$outer:meta])* enum $kind:ident { $($(#[$doc:meta])* $name:ident,)* }) => {
        $(#[$outer])*
        #[derive(Clone, Copy, Debug)]
        pub enum $kind { $($(#[$doc])* $name,)* }

        impl $kind {
            pub const ALL: &[&str] = &[$(stringify!($name),)*];
        }
    };
}
pub(crate) use events;

pub fn record(event: impl Debug) {
    if SEEN.with_borrow_mut(|seen| seen.insert(format!("{event:?}"))) {
        note(format_args!("census: {event:?}"));
    }
}

pub fn record_if(has_occurred: bool, event: impl Debug) {
    if has_occurred {
        record(event);
    }
}

/// The names of those that have occurred since the last call.
pub fn take() -> BTreeSet<String> {
    SEEN.take()
}
