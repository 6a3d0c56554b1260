//! The calls that give commands for pools. Each command has a thread of its own, since it can take
//! hours. Its client asks for reports until there is a result, so no call waits for long.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use zcstore_os::spawn_thread;
use zcstore_protocol::control::link::Answer;
use zcstore_protocol::control::pool::{Command, Entry, Report};
use zcstore_protocol::control::{
    Access, Blob, Cause, ClaimSummary, Fault, Name, Role, Text, encode,
};
use zcstore_protocol::limits::MAX_CONTROL_BYTES;
use zcstore_volume::Progress as Copied;

use super::connection::{Connection, Open, Pending, Progress};
use super::pooled::PooledKey;
use super::{Message, Source, Target};
use crate::catalog::VolumeKey;
use crate::pool_commands::{Job, Outcome};

/// How long a call waits for a result. Any relay's timeout is longer.
const REPORT_INTERVAL: Duration = Duration::from_millis(200);
/// A tenant's commands that may be running.
const MAX_COMMANDS: usize = 64;
/// A message has room for this much of entries and their lengths.
const REPORT_BYTES: usize = MAX_CONTROL_BYTES - 64;

/// A connection's latest command. Dropping it cancels that.
pub struct Running {
    id: CommandId,
    copied: Arc<Copied>,
    /// Has an import go on to its end.
    publish: mpsc::Sender<()>,
    /// What has yet to be reported of its result.
    result: Option<Result<VecDeque<Blob>, Fault>>,
    /// It asks whether its client still waits. Only a call that follows a later report shows that,
    /// since an earlier one may have lain in a socket while this target was frozen.
    doubt: Option<mpsc::Sender<()>>,
    reported_doubt: Option<mpsc::Sender<()>>,
}

/// What a command's thread has to say.
pub enum CommandNews {
    Result(Outcome),
    Doubt(mpsc::Sender<()>),
}

/// Tells a command from the earlier ones of a connection with the same id.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct CommandId(pub u64);

impl Drop for Running {
    fn drop(&mut self) {
        self.copied.cancel();
    }
}

impl Running {
    fn working(&self) -> Answer {
        let (done, total) = self.copied.get();
        Answer::Report(Report::Working(done, total))
    }

    /// Unless it has nothing to say now.
    fn report(&mut self) -> Option<Answer> {
        if self.doubt.is_some() {
            self.reported_doubt = self.doubt.take();
            return Some(self.working());
        }
        let mut left = match self.result.take()? {
            Ok(left) => left,
            Err(fault) => return Some(Answer::Refused(fault)),
        };
        let mut bytes = 0;
        let fits = |entry: &&Blob| {
            bytes += entry.0.len() + 2;
            bytes <= REPORT_BYTES
        };
        let count = left.iter().take_while(fits).count();
        let (entries, is_last) = (left.drain(..count).collect(), left.is_empty());
        self.result = (!is_last).then_some(Ok(left));
        Some(Answer::Report(Report::Entries { entries, is_last }))
    }
}

impl Target {
    pub(super) fn on_command(
        &mut self,
        connection: &Connection,
        open: &mut Open,
        command: Command,
    ) -> Result<Progress, Fault> {
        match (command, &mut open.command) {
            (Command::Continue, Some(running)) => {
                _ = running.reported_doubt.take().map(|job| job.send(()))
            }
            (Command::Publish, Some(running)) => {
                let Connection { initiator, asked_for, .. } = connection;
                let grant = self.catalog.grant(
                    &initiator.tenant,
                    asked_for,
                    Access::Observe,
                    initiator.key,
                )?;
                if !grant.pool.is_some_and(|rights| rights.may_manage)
                    || running.publish.send(()).is_err()
                {
                    return Err(Fault::new(
                        Role::Target,
                        Cause::Denied,
                        "has no draft that this tenant may publish",
                    ));
                }
            }
            (Command::Continue | Command::Publish, None) => {
                return Err(Fault::out_of_turn(Role::Initiator));
            }
            (command, _) => open.command = Some(self.start_command(connection, command)?),
        }
        if let Some(answer) = open.command.as_mut().and_then(Running::report) {
            return Ok(Progress::Answered(answer));
        }
        self.reactor
            .set_deadline(Source::Command(connection.key), Some(self.now + REPORT_INTERVAL));
        Ok(Progress::Waits(Pending::Report))
    }

    fn start_command(
        &mut self,
        connection: &Connection,
        command: Command,
    ) -> Result<Running, Fault> {
        let Connection { key, initiator, asked_for, .. } = connection;
        let shortage = |why: &dyn std::fmt::Display| {
            Fault::new(
                Role::Target,
                Cause::Shortage,
                format_args!("cannot start a command now: {why}"),
            )
        };
        self.running_commands.retain(|_, count| Arc::strong_count(count) > 1);
        let counted = self.running_commands.entry(initiator.holder.clone()).or_default().clone();
        if Arc::strong_count(&counted) > MAX_COMMANDS + 1 {
            return Err(shortage(&format_args!("the tenant has {MAX_COMMANDS} running")));
        }

        self.latest_command.0 += 1;
        let (id, key, mailbox) = (self.latest_command, *key, self.mailbox.sender());
        let ((publish, published), asker) = (mpsc::channel(), self.mailbox.sender());
        let copied = Arc::new(Copied::asking(move || {
            let (doubt, confirmation) = mpsc::channel();
            asker.send(Message::Reported(key, id, CommandNews::Doubt(doubt)));
            confirmation.recv().is_ok()
        }));
        let job = Job {
            target: self.handle(),
            tenant: initiator.tenant.clone(),
            grants: self
                .catalog
                .tenant(&initiator.tenant)
                .map(|tenant| tenant.grants.clone())
                .unwrap_or_default(),
            subject: asked_for.clone(),
            asker: connection.to_string(),
            user: initiator.in_brief(),
            timeout: self.settings.control_timeout,
            progress: copied.clone(),
            report: Box::new(move |outcome| {
                mailbox.send(Message::Reported(key, id, CommandNews::Result(outcome)))
            }),
            published,
        };
        spawn_thread("command", move || (job.run(command), counted).0)
            .map_err(|error| shortage(&error))?;
        Ok(Running { id, copied, publish, result: None, doubt: None, reported_doubt: None })
    }

    /// A command has a result, or else a call has waited long enough for one.
    pub(super) fn on_reported(
        &mut self,
        connection: &Connection,
        open: &mut Open,
        news: Option<(CommandId, CommandNews)>,
    ) -> Option<Progress> {
        let running = open.command.as_mut()?;
        let encoded = |entries: Vec<Entry>| entries.iter().flat_map(encode).map(Blob).collect();
        match news {
            Some((id, _)) if id != running.id => return None,
            Some((_, CommandNews::Result(outcome))) => running.result = Some(outcome.map(encoded)),
            Some((_, CommandNews::Doubt(doubt))) => running.doubt = Some(doubt),
            None => {}
        }
        let Some(Pending::Report) = open.call else { return None };
        self.reactor.set_deadline(Source::Command(connection.key), None);
        Some(Progress::Answered(running.report().unwrap_or_else(|| running.working())))
    }

    /// Lets a tenant open a draft, or with `None`, nobody any more.
    pub(crate) fn set_draft_owner(&mut self, key: PooledKey, tenant: Option<Text>) {
        match tenant {
            Some(tenant) => self.drafts.insert(key, tenant),
            None => self.drafts.remove(&key),
        };
    }

    /// The claims on those volumes of a pool that have a writer at this target.
    pub(crate) fn present_claims(&self, pool: VolumeKey) -> Vec<(Name, Option<ClaimSummary>)> {
        let open = self
            .open_volumes_of(pool)
            .map(|(name, served)| (name, &self.volumes[&served.key].admissions));
        let written = open.filter(|(_, admissions)| admissions.has_writer());
        written.map(|(name, admissions)| (name.clone(), admissions.claim_summary())).collect()
    }
}
