//! How a command keeps a pool's volume open, or closed, at this target.

use std::ops::Deref;
use std::sync::mpsc;

use zcstore_control::Handle;
use zcstore_protocol::control::Cause;
use zcstore_volume::Problem;

use crate::Target;
use crate::control::{Opened, PooledKey, Waiter};

/// Keeps a volume open.
pub struct Pin(Opened, #[expect(dead_code, reason = "dropping it ends the pin")] Hold);

/// Keeps it closed. Whoever wants it meanwhile waits.
pub struct Reservation(#[expect(dead_code, reason = "dropping it ends the reservation")] Hold);

struct Hold(Handle<Target>, PooledKey);

impl Pin {
    /// `user` is for other targets.
    pub fn new(target: &Handle<Target>, key: PooledKey, user: &str) -> Result<Self, Problem> {
        take(target, key, user, Waiter::Pin).map(|(opened, hold)| Self(opened, hold))
    }
}

impl Deref for Pin {
    type Target = Opened;

    fn deref(&self) -> &Opened {
        &self.0
    }
}

impl Reservation {
    /// Fails if the volume has a user.
    pub fn new(target: &Handle<Target>, key: PooledKey) -> Result<Self, Problem> {
        take(target, key, "", Waiter::Reserve).map(|((), hold)| Self(hold))
    }
}

fn take<T: Send + 'static>(
    target: &Handle<Target>,
    key: PooledKey,
    user: &str,
    waiter: fn(mpsc::Sender<Result<T, Problem>>) -> Waiter,
) -> Result<(T, Hold), Problem> {
    let ((tell, told), wanted, user) = (mpsc::channel(), key.clone(), user.to_owned());
    // A target that has stopped drops the sender.
    let _ = target.call(move |target| target.wait_for_pooled(wanted, waiter(tell), user));
    let taken = told.recv().map_err(|_| Problem::new(Cause::ShuttingDown, "it is stopping"))??;
    Ok((taken, Hold(target.clone(), key)))
}

impl Drop for Hold {
    fn drop(&mut self) {
        let key = self.1.clone();
        let _ = self.0.call(move |target| target.leave_pooled(&key));
    }
}
