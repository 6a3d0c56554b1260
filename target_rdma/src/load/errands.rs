//! Calls on paths. Any of them can wait for ever, as on a dead NFS mount or a frozen file system.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use zcstore_os::spawn_thread;

/// How long a path may take to answer.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// How long an errand may hold up those behind it before they get another thread.
const HEAD_START: Duration = Duration::from_millis(20);

/// Runs errands on other threads, and gives up on those that hang.
#[derive(Default)]
pub struct Errands {
    /// A path gets no further errand until the one that was given up has ended.
    overdue: BTreeMap<PathBuf, Weak<()>>,
}

impl Errands {
    /// Each errand's result, in order. One that comes too late is dropped.
    pub fn run<T: Send + 'static>(
        &mut self,
        errands: Vec<(PathBuf, impl FnOnce() -> anyhow::Result<T> + Send + 'static)>,
        patience: Duration,
    ) -> Vec<anyhow::Result<T>> {
        self.overdue.retain(|_, errand| errand.strong_count() > 0);
        let (mut results, mut unfinished, mut queue) =
            (Vec::new(), BTreeMap::new(), VecDeque::new());
        for (index, (path, errand)) in errands.into_iter().enumerate() {
            results.push(Err(anyhow!("{}: its file system does not answer", path.display())));
            if !self.overdue.contains_key(&path) {
                let alive = Arc::new(());
                unfinished.insert(index, (path, Arc::downgrade(&alive)));
                queue.push_back((index, errand, alive));
            }
        }

        let (queue, (tell, told)) = (Arc::new(Mutex::new(queue)), mpsc::channel());
        let (mut is_held_up, mut last_news) = (true, Instant::now());
        while !unfinished.is_empty() && last_news.elapsed() < patience {
            if is_held_up && !queue.lock().unwrap_or_else(PoisonError::into_inner).is_empty() {
                let (queue, tell) = (queue.clone(), tell.clone());
                let next = move || queue.lock().unwrap_or_else(PoisonError::into_inner).pop_front();
                // If no thread can be had now, the next round tries again.
                let _ = spawn_thread("errands", move || {
                    while let Some((index, errand, _alive)) = next() {
                        drop(tell.send((index, errand())));
                    }
                });
            }
            let news = told.recv_timeout(HEAD_START);
            is_held_up = news.is_err();
            if let Ok((index, result)) = news {
                (results[index], last_news) = (result, Instant::now());
                unfinished.remove(&index);
            }
        }
        self.overdue.extend(unfinished.into_values());
        results
    }

    /// The same for a single errand.
    pub fn run_one<T: Send + 'static>(
        &mut self,
        path: PathBuf,
        errand: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
        patience: Duration,
    ) -> anyhow::Result<T> {
        self.run(vec![(path, errand)], patience).remove(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_errand_that_hangs_holds_up_only_its_own_path_and_only_while_it_lasts() {
        let (mut errands, (release, released)) = (Errands::default(), mpsc::channel::<()>());
        let errand = |gate: Option<mpsc::Receiver<()>>| move || Ok(gate.map(|gate| gate.recv()));
        let both = vec![("dead".into(), errand(Some(released))), ("fine".into(), errand(None))];
        let results = errands.run(both, Duration::from_secs(2));
        assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [false, true]);

        assert!(errands.run_one("dead".into(), errand(None), PATIENCE).is_err());
        drop(release);
        while errands.run_one("dead".into(), errand(None), PATIENCE).is_err() {
            std::thread::yield_now();
        }
    }
}
