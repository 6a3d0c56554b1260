//! Why a configuration is loaded, which decides what one volume's or key's trouble means.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Start,
    /// `--check`, perhaps beside a running target.
    Check,
    Reload,
    /// `reload --dry-run`.
    Rehearsal,
    /// Another try at what was unavailable, with the configuration that is being served.
    Recovery,
}

impl Occasion {
    /// Whether nothing is going to be opened.
    pub fn is_only_asking(self) -> bool {
        matches!(self, Self::Check | Self::Rehearsal)
    }

    /// Whether the rest is served without something that cannot be used. If an edit has just named
    /// that thing, the edit is more likely wrong than the storage.
    pub fn goes_on_without(self, is_newly_named: bool) -> bool {
        match self {
            Self::Start | Self::Recovery => true,
            Self::Reload | Self::Rehearsal => !is_newly_named,
            Self::Check => false,
        }
    }
}
