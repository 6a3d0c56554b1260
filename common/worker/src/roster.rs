//! A worker's active tasks, and whose turn it is.
//!
//! Ordinary tasks go round. An urgent one need not wait for all of them: it is polled again after
//! only a few have had work, as many as there are urgent ones, so that neither kind starves.

#[derive(Debug, Default)]
pub struct Roster {
    pub urgent: Vec<usize>,
    pub ordinary: Vec<usize>,
    /// The next ordinary one.
    pub cursor: usize,
    /// Urgent tasks, parked ones included.
    urgent_members: usize,
}

impl Roster {
    /// Adds a new task, which makes `members` in all.
    pub fn enrol(&mut self, key: usize, is_urgent: bool, members: usize) {
        self.urgent_members += usize::from(is_urgent);
        self.urgent.reserve(self.urgent_members);
        self.ordinary.reserve(members);
        self.activate(key, is_urgent);
    }

    pub fn strike_off(&mut self, is_urgent: bool) {
        self.urgent_members -= usize::from(is_urgent);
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
    pub fn stretch(&self) -> usize {
        if self.urgent_members == 0 { usize::MAX } else { self.urgent.len().max(1) }
    }
}
