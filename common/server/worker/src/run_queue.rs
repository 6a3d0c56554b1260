//! A worker's active tasks, and whose turn it is.
//!
//! Ordinary tasks go round. An urgent one need not wait for all of them: it is polled again after
//! only a few have had work, as many as there are urgent ones, so that neither kind starves.

#[derive(Debug, Default)]
pub struct RunQueue {
    pub urgent: Vec<usize>,
    pub ordinary: Vec<usize>,
    /// The next ordinary one.
    pub cursor: usize,
    /// Urgent tasks, parked ones included.
    urgent_members: usize,
}

impl RunQueue {
    /// Adds a new task, which makes `tasks` in all.
    pub fn add(&mut self, key: usize, is_urgent: bool, tasks: usize) {
        self.urgent_members += usize::from(is_urgent);
        self.urgent.reserve(self.urgent_members);
        self.ordinary.reserve(tasks);
        self.activate(key, is_urgent);
    }

    pub fn remove(&mut self, is_urgent: bool) {
        self.urgent_members -= usize::from(is_urgent);
    }

    /// Moves a task, which may be parked, to the other kind.
    pub fn set_urgent(&mut self, key: usize, is_urgent: bool) {
        self.remove(!is_urgent);
        self.urgent_members += usize::from(is_urgent);
        self.urgent.reserve(self.urgent_members);
        let former = if is_urgent { &mut self.ordinary } else { &mut self.urgent };
        if let Some(position) = former.iter().position(|&it| it == key) {
            former.swap_remove(position);
            self.activate(key, is_urgent);
        }
    }

    pub fn activate(&mut self, key: usize, is_urgent: bool) {
        if is_urgent { &mut self.urgent } else { &mut self.ordinary }.push(key);
    }

    pub fn has_urgent(&self) -> bool {
        self.urgent_members > 0
    }

    pub fn len(&self) -> usize {
        self.urgent.len() + self.ordinary.len()
    }

    /// How many ordinary tasks may have work before the worker looks at its urgent ones again.
    pub fn batch_size(&self) -> usize {
        if self.urgent_members == 0 { usize::MAX } else { self.urgent.len().max(1) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_changes_its_kind_whether_it_is_active_or_parked() {
        let mut queue = RunQueue::default();
        (0..2).for_each(|key| queue.add(key, false, 2));
        let parked = queue.ordinary.pop().unwrap();
        [0, parked].into_iter().for_each(|key| queue.set_urgent(key, true));
        assert_eq!((&queue.urgent[..], queue.len()), (&[0][..], 1));
        queue.set_urgent(0, false);
        assert!(queue.ordinary == [0] && queue.has_urgent());
        queue.set_urgent(parked, false);
        assert!(queue.len() == 1 && !queue.has_urgent());
    }
}
