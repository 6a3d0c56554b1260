//! What people type: sizes, durations, and the `--json` file of each program.

#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use clap::{ArgMatches, Command};
use zcstore_cli::fuzzing::flag_file_arguments;
use zcstore_cli::units::{duration, format_size, size};
use zcstore_fuzz::file_of;

/// Each with the matches of an empty command line.
static PROGRAMS: LazyLock<[(Command, ArgMatches); 3]> = LazyLock::new(|| {
    [initiator_comch::command_line(), comch_to_rdma::command_line(), target_rdma::command_line()]
        .map(|command| (command.clone(), command.get_matches_from(["program"])))
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(text) = str::from_utf8(bytes) {
        units(text);
    }
    let file = file_of(bytes);
    for (command, given) in &*PROGRAMS {
        // Whatever a value holds, it stays a value: the file can only set flags by their names.
        for argument in flag_file_arguments(file.path(), command, given).unwrap_or_default() {
            let argument = argument.into_string().unwrap();
            let name = argument.strip_prefix("--").unwrap().split('=').next().unwrap();
            let mut known =
                command.get_arguments().flat_map(|it| it.get_long_and_visible_aliases());
            assert!(name != "json" && known.any(|names| names.contains(&name)), "{argument}");
        }
    }
});

fn units(text: &str) {
    if let Ok(bytes) = size(text) {
        assert_eq!(size(&format_size(bytes)), Ok(bytes));
        assert_eq!(size(&text.to_ascii_uppercase()), Ok(bytes));
    }
    if let Ok(time) = duration(text) {
        assert!(time <= Duration::from_secs(365 * 24 * 60 * 60));
        assert_eq!(duration(&format!("{time:?}")), Ok(time));
    }
    if let Ok(number) = text.parse::<u64>()
        && !text.starts_with('+')
    {
        assert_eq!(size(text), Ok(number));
        assert_eq!(size(&format!("{text}k")).ok(), number.checked_mul(1024));
    }
}
