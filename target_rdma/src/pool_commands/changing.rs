//! The commands for a volume that exists.

use zcstore_cli::units::format_size;
use zcstore_protocol::control::pool::{Entry, LimitChange};
use zcstore_protocol::control::{Cause, Fault, shown_name};
use zcstore_volume::Problem;

use super::creating::check_size;
use super::{Done, Job};
use crate::admin::release_claim;
use crate::snapshot;

/// Less would hold a single request up for minutes.
const MIN_BANDWIDTH: u64 = 64 << 10;

impl Job {
    pub(super) fn resize(&self, bytes: u64, allows_oversize: bool) -> Done {
        let (name, granted) = self.managed(Some(false))?;
        let pin = self.pin(&name, &granted)?;
        let _sizing = granted.pool.hold_sizing();
        let geometry = pin.served.volume.geometry();
        let former = geometry.capacity;
        if bytes < former {
            let why =
                format!("it has {} already, and nothing shrinks a volume", format_size(former));
            return Err(Problem::new(Cause::Invalid, why));
        } else if bytes == former {
            return Ok(vec![Entry::Unchanged]);
        }
        check_size(bytes, geometry.io_alignment.into())?;
        granted.check_room(bytes, former, allows_oversize)?;
        self.progress.confirm()?;
        pin.volume.grow_to(bytes)?;
        let served = pin.served.clone();
        self.call(move |target| target.update_capacity(&served))?;
        self.changed(format_args!(
            "resized volume '{name}' from {} to {}",
            format_size(former),
            format_size(bytes)
        ))
    }

    pub(super) fn limit(&self, change: LimitChange) -> Done {
        let (name, granted) = self.managed(Some(false))?;
        if change.bandwidth.is_some_and(|rate| (1..MIN_BANDWIDTH).contains(&rate)) {
            let why = format!(
                "a bandwidth is at least {} a second; write a unit, as in 100M",
                format_size(MIN_BANDWIDTH)
            );
            return Err(Problem::new(Cause::Invalid, why));
        }
        let pin = self.pin(&name, &granted)?;
        let _sizing = granted.pool.hold_sizing();
        let former = pin.volume.limits();
        self.progress.confirm()?;
        pin.volume.change_limits(change)?;
        let (key, limits) = ((granted.rights.key, name.clone()), pin.volume.limits());
        self.call(move |target| target.follow_limits(&key))?;
        if limits == former {
            return Ok(vec![Entry::Unchanged]);
        }
        let [iops, bandwidth] = [limits.iops, limits.bandwidth]
            .map(|rate| if rate == 0 { "any".into() } else { rate.to_string() });
        self.changed(format_args!(
            "limited volume '{name}' to {iops} requests and {bandwidth} bytes a second"
        ))
    }

    pub(super) fn remove(&self) -> Done {
        let (name, granted) = self.managed(None)?;
        match self
            .while_closed(&name, &granted, || granted.pool.storage.remove(&name, &self.progress))?
        {
            true => self.changed(format_args!("removed {} '{name}'", name.kind())),
            false => Ok(vec![Entry::Unchanged]),
        }
    }

    pub(super) fn snapshot(&self) -> Done {
        let (name, granted) = self.managed(Some(true))?;
        let (pin, storage) = (self.pin(&name.without_snapshot(), &granted)?, &granted.pool.storage);
        if storage.size_of(&name)?.is_some() {
            // To call an old snapshot a success would give a backup stale data.
            let why = "it exists, and the volume has changed since; choose another name, or remove it first";
            let is_current = storage.is_current(&name, &self.progress)?;
            return is_current
                .then(|| vec![Entry::Unchanged])
                .ok_or(Problem::new(Cause::Exists, why));
        }
        self.progress.confirm()?;
        let draft = pin.volume.start_snapshot(&name)?;
        snapshot::make(&self.target, pin.served.clone(), draft, self.timeout, &self.progress)?;
        self.changed(format_args!("made snapshot '{name}'"))
    }

    pub(super) fn roll_back(&self) -> Done {
        let (name, granted) = self.managed(Some(true))?;
        let volume = name.without_snapshot();
        self.while_closed(&volume, &granted, || {
            granted.pool.storage.roll_back(&name, &self.progress)
        })?;
        self.changed(format_args!("rolled volume '{volume}' back to '{name}'"))
    }

    pub(super) fn release(&self) -> Done {
        let subject = self.subject.as_str();
        let configured = self
            .grants
            .iter()
            .find(|grant| grant.pool.is_none() && shown_name(&grant.name) == subject);
        let (served, _pin) = match configured {
            // Any writer could take the volume over instead.
            Some(grant) if grant.read_only => {
                return Err(Problem::new(Cause::Denied, "this tenant may only read it"));
            }
            Some(grant) => (grant.served.clone(), None),
            None => {
                let (name, granted) = self.managed(Some(false))?;
                let pin = self.pin(&name, &granted)?;
                (pin.served.clone(), Some(pin))
            }
        };
        served.absence().map_or(Ok(()), |why| Err(Problem::new(Cause::Unavailable, why)))?;
        self.progress.confirm()?;
        let released = release_claim(&self.target, served, self.timeout).map_err(|error| {
            match error.downcast::<Fault>() {
                Ok(fault) => Problem::new(fault.cause(), format_args!("it {}", fault.reason)),
                Err(error) => error.into(),
            }
        })?;
        self.changed(format_args!("released the claim of volume '{}'", self.subject))?;
        Ok(vec![released.map_or(Entry::Unchanged, Entry::Released)])
    }
}
