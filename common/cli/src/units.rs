//! Sizes and durations, as people type them.

use std::time::Duration;

const SIZE_UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/// Long enough for any run, and short enough that adding it to a time cannot overflow.
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Splits `1.5 GiB` into the fraction 15/10 and `gib`.
fn split(text: &str) -> Option<(u128, u128, String)> {
    let text = text.trim();
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let numerator = format!("{whole}{fraction}").parse().ok()?;
    let denominator = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some((numerator, denominator, unit.trim_start().to_lowercase()))
}

/// Reads `4096`, `4k`, `4Ki`, `4KiB` or `1.5G`, in any letter case. Every suffix is a power of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    let malformed = || "expected a size such as 4096, 4k, 4KiB or 1G".to_string();
    let (numerator, denominator, unit) = split(text).ok_or_else(malformed)?;
    let power = match unit.as_str() {
        "" | "b" | "byte" | "bytes" => 0,
        unit => {
            let (prefix, rest) = unit.split_at_checked(1).ok_or_else(malformed)?;
            let power = "kmgtp".find(prefix).filter(|_| matches!(rest, "" | "b" | "i" | "ib"));
            1 + power.ok_or_else(malformed)? as u32
        }
    };
    let too_large = || format!("the largest size is {} bytes", u64::MAX);
    let scaled = numerator.checked_mul(1024u128.pow(power)).ok_or_else(too_large)?;
    if scaled % denominator != 0 {
        return Err("a size is a whole number of bytes".into());
    }
    (scaled / denominator).try_into().map_err(|_| too_large())
}

/// Reads `2` (seconds), `1.5s`, `500ms`, `20us`, `3m` or `1h`, in any letter case.
pub fn duration(text: &str) -> Result<Duration, String> {
    let malformed = || "expected a duration such as 2, 1.5s, 500ms or 3m".to_string();
    let (numerator, denominator, unit) = split(text).ok_or_else(malformed)?;
    let unit = match unit.as_str() {
        "ns" => Duration::from_nanos(1),
        "us" | "µs" | "μs" | "usec" => Duration::from_micros(1),
        "ms" | "msec" => Duration::from_millis(1),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Duration::from_secs(1),
        "m" | "min" | "mins" | "minute" | "minutes" => Duration::from_secs(60),
        "h" | "hr" | "hour" | "hours" => Duration::from_secs(60 * 60),
        _ => return Err(malformed()),
    };
    let nanos = numerator.checked_mul(unit.as_nanos()).map(|scaled| scaled / denominator);
    let nanos = nanos.filter(|&nanos| nanos <= MAX_DURATION.as_nanos());
    Ok(Duration::from_nanos(nanos.ok_or("the longest duration is 8760h")? as u64))
}

/// As [`duration`], but refuses zero.
pub fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|it| !it.is_zero()).ok_or("it must be more than zero".into())
}

/// Writes a size exactly, in the largest unit that divides it.
pub fn format_size(bytes: u64) -> String {
    let divides = if bytes == 0 { 0 } else { bytes.trailing_zeros() as usize / 10 };
    let power = divides.min(SIZE_UNITS.len() - 1);
    format!("{} {}", bytes >> (10 * power), SIZE_UNITS[power])
}

/// Writes a size for people to compare: in the largest unit that it has one of, to a tenth of that.
pub fn approximate_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() as usize / 10).min(SIZE_UNITS.len() - 1);
    let number = format!("{:.1}", bytes as f64 / (1_u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), SIZE_UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_1024_in_any_case() {
        for text in
            ["4096", "4096B", "4k", "4K", "4kb", "4Ki", "4KiB", "4KIB", " 4 KiB\r\n", "4.0k"]
        {
            assert_eq!(size(text), Ok(4096), "{text:?}");
        }
        assert_eq!(size("1.5G"), Ok(3 << 29));
        assert_eq!(size("18446744073709551615"), Ok(u64::MAX));
        for text in ["", "k", "-1", "4x", "4kk", "1e3", "1.2.3", "0.1k", "16384P", "4é", "1,000"] {
            assert!(size(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn durations_are_seconds_unless_they_say() {
        for text in
            ["1.5", "1.5s", "1500ms", "1500MS", "1500 msec", "1.5 seconds", "1500000us", "0.025m"]
        {
            assert_eq!(duration(text), Ok(Duration::from_millis(1500)), "{text:?}");
        }
        for text in ["", "s", "-1", "2d", "nan", "inf", "9999999h"] {
            assert!(duration(text).is_err(), "{text:?}");
        }
        assert!(positive_duration("0ms").is_err());
    }

    #[test]
    fn a_written_size_reads_back_the_same() {
        for bytes in [0, 1, 1536, 4096, 256 << 20, 1 << 63, u64::MAX] {
            assert_eq!(size(&format_size(bytes)), Ok(bytes));
        }
        assert_eq!(format_size(256 << 20), "256 MiB");
    }
}
