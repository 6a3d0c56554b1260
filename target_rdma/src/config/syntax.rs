//! The configuration file as it is written, with the place of each value.

use std::fmt;
use std::ops::Range;

use serde::de::{self, Deserialize, Deserializer, Visitor};
use toml::Spanned;
use zcstore_cli::units;

use crate::qos::{Cost, Point};

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    #[serde(default)]
    pub volume: Vec<Volume>,
    #[serde(default)]
    pub pool: Vec<Pool>,
    #[serde(default)]
    pub tenant: Vec<Tenant>,
    #[serde(default)]
    pub calibration: Vec<Calibration>,
    #[serde(default)]
    pub nvme_host: Vec<NvmeHost>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[nvme_host]] table")]
pub struct NvmeHost {
    pub nqn: Spanned<String>,
    pub tenant: Option<Spanned<String>>,
    pub tls_key_file: Option<Spanned<String>>,
    pub dhchap_key_file: Option<Spanned<String>>,
    pub dhchap_ctrl_key_file: Option<Spanned<String>>,
    pub no_auth: Option<Spanned<bool>>,
    #[serde(default)]
    pub open_discovery: bool,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[volume]] table")]
pub struct Volume {
    pub name: Spanned<String>,
    pub file: Option<Spanned<String>>,
    pub memory: Option<Spanned<Size>>,
    pub rbd: Option<Spanned<String>>,
    pub ceph_conf: Option<Spanned<String>>,
    pub ceph_user: Option<Spanned<String>>,
    pub capacity: Option<Spanned<Size>>,
    pub block_size: Option<Spanned<Size>>,
    pub read_only: Option<Spanned<bool>>,
    pub volatile: Option<Spanned<bool>>,
    pub format: Option<crate::volume_spec::Format>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[pool]] table")]
pub struct Pool {
    pub name: Spanned<String>,
    pub folder: Option<Spanned<String>>,
    pub rbd: Option<Spanned<String>>,
    pub ceph_conf: Option<Spanned<String>>,
    pub ceph_user: Option<Spanned<String>>,
    pub max_size: Option<Spanned<Size>>,
    pub volatile: Option<Spanned<bool>>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[tenant]] table")]
pub struct Tenant {
    pub name: Spanned<String>,
    #[serde(default)]
    pub volumes: Vec<Spanned<String>>,
    #[serde(default)]
    pub read_only_volumes: Vec<Spanned<String>>,
    #[serde(default)]
    pub pools: Vec<Spanned<String>>,
    #[serde(default)]
    pub read_only_pools: Vec<Spanned<String>>,
    #[serde(default)]
    pub managed_pools: Vec<Spanned<String>>,
    pub slo: Option<Slo>,
    pub weight: Option<Spanned<i64>>,
    pub max_iops: Option<Spanned<i64>>,
    pub max_connections: Option<Spanned<i64>>,
    pub max_queues: Option<Spanned<i64>>,
    pub max_lent_memory: Option<Spanned<Size>>,
    pub psk_file: Option<Spanned<Paths>>,
}

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a path in quotes, or a list of them")]
pub enum Paths {
    One(String),
    Several(Vec<String>),
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { iops = 10000, p95_latency_us = 500 }")]
pub struct Slo {
    pub iops: Spanned<i64>,
    pub p95_latency_us: Spanned<i64>,
    pub read_percent: Option<Spanned<i64>>,
    pub request_size: Option<Spanned<Size>>,
    pub burst_ms: Option<Spanned<i64>>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[calibration]] table")]
pub struct Calibration {
    pub volume: Spanned<String>,
    pub read: Cost,
    pub write: Cost,
    pub curve: Spanned<Vec<Point>>,
}

/// A number of bytes, or a text with a unit.
#[derive(Clone, Copy)]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Size(0))
    }
}

impl Visitor<'_> for Size {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a size such as 4096 or \"256MiB\"")
    }

    fn visit_i64<E: de::Error>(self, bytes: i64) -> Result<Self, E> {
        self.visit_str(&bytes.to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self, E> {
        units::size(text).map(Size).map_err(E::custom)
    }
}

/// Something wrong at a place in the file.
#[derive(Debug)]
pub struct Mistake {
    pub place: Range<usize>,
    pub key: String,
    pub why: String,
}

impl Mistake {
    pub fn new<T>(value: &Spanned<T>, key: &str, why: impl fmt::Display) -> Self {
        Self { place: value.span(), key: key.into(), why: why.to_string() }
    }

    pub fn line(&self, text: &str) -> usize {
        1 + text.bytes().take(self.place.start).filter(|&byte| byte == b'\n').count()
    }
}

pub fn parse(text: &str) -> Result<File, Mistake> {
    super::limits::check(text).map_err(|(place, why)| Mistake {
        place,
        key: String::new(),
        why,
    })?;
    toml::from_str(text).map_err(|error| {
        let place = error.span().unwrap_or_default();
        let key = key_at(text, &place);
        let why = match lookalike_at(text, &place) {
            Some(sign) => {
                format!("U+{:04X} only looks like a space or a quote; retype it", u32::from(sign))
            }
            None => in_plain_words(error.message().trim(), key),
        };
        Mistake { why, key: key.into(), place }
    })
}

/// Text that was pasted from a web page or a word processor has these.
fn lookalike_at(text: &str, place: &Range<usize>) -> Option<char> {
    let word = text.get(place.start..)?.split([' ', '"', '\'', '#', '\n']).next()?;
    word.chars().find(|sign| !sign.is_ascii() && (sign.is_whitespace() || "‘’“”".contains(*sign)))
}

/// The parser speaks of Rust's fields and types.
fn in_plain_words(message: &str, key: &str) -> String {
    const WORDS: [(&str, &str); 6] = [
        (" field", " key"),
        ("type: map", "type: table"),
        ("type: sequence", "type: list"),
        ("expected i64", "expected a whole number"),
        ("expected a boolean", "expected true or false, without quotes"),
        ("expected a sequence", "expected a list in square brackets"),
    ];
    let is_table = ["volume", "pool", "tenant", "calibration", "nvme_host"].contains(&key);
    if is_table && (message.ends_with("expected a sequence") || message == "duplicate key") {
        return format!("start each {key} with the line [[{key}]], in double brackets");
    }
    WORDS.iter().fold(message.into(), |message, (rust, plain)| message.replace(rust, plain))
}

/// The key at `place`, or else the one whose value is there. The parser tells only the place.
fn key_at<'a>(text: &'a str, place: &Range<usize>) -> &'a str {
    let is_key = |c: char| c.is_alphanumeric() || "_-".contains(c);
    let Some((before, rest)) = text.split_at_checked(place.start) else { return "" };
    let after_word = rest.trim_start_matches(is_key);
    let line = before.rsplit('\n').next().unwrap_or_default();
    if rest.len() > after_word.len() && after_word.trim_start_matches(' ').starts_with('=') {
        &rest[..rest.len() - after_word.len()]
    } else if matches!((line.trim(), rest.starts_with('[')), ("", true) | ("[" | "[[", _)) {
        rest.trim_start_matches('[').split(|c| !is_key(c)).next().unwrap_or_default()
    } else {
        // An array may have begun on an earlier line.
        let since_key = before.rsplit('=').next().unwrap_or_default();
        let is_element = since_key.trim_start().starts_with('[') && !since_key.contains(']');
        let (key, _) = if is_element { before } else { line }.rsplit_once('=').unwrap_or_default();
        key.trim_end().rsplit(|c| !is_key(c)).next().unwrap_or_default()
    }
}
