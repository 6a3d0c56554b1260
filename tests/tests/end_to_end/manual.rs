//! The README and the manual's pages lead to each other.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap()
}

fn pages() -> Vec<PathBuf> {
    let files = fs::read_dir(root().join("docs")).unwrap().map(|it| it.unwrap().path());
    files.filter(|it| it.extension().is_some_and(|it| it == "md")).collect()
}

/// A page without its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// The file of each local link, and its anchor, which may be empty.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let prose = prose(page);
    let targets = prose.split("](").skip(1).filter_map(|it| it.split(')').next());
    let link = |target: &str| match target.split_once('#').unwrap_or((target, "")) {
        ("", anchor) => (page.into(), anchor.into()),
        (file, anchor) => (page.with_file_name(file), anchor.into()),
    };
    targets.filter(|it| !it.contains("://")).map(link).collect()
}

/// As GitHub makes them from headings.
fn anchors(page: &Path) -> BTreeSet<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), "")
    };
    prose(page).lines().filter(|it| it.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    for page in pages().into_iter().chain([root().join("README.md")]) {
        for (file, anchor) in links(&page) {
            let is_there = file.exists() && (anchor.is_empty() || anchors(&file).contains(&anchor));
            assert!(is_there, "{} links to {}#{anchor}", page.display(), file.display());
        }
    }
}

#[test]
fn the_readme_lists_every_page() {
    let listed: Vec<_> = links(&root().join("README.md")).into_iter().map(|it| it.0).collect();
    let missing: Vec<_> = pages().into_iter().filter(|page| !listed.contains(page)).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
