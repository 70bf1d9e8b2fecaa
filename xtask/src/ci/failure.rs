//! Finds, in the log of a guest or of a check, what has failed and the lines that say why.

/// How many lines are shown of each failure.
const MAX_LINES: usize = 40;
/// A failed assertion can print a whole event or table on one line.
const MAX_LINE_CHARACTERS: usize = 600;

/// The scenarios that have failed, and the one that was still running if the guest was stopped.
pub fn scenarios(log: &str) -> impl Iterator<Item = &str> {
    log.lines().filter_map(|line| {
        let (name, result) = line.strip_prefix("test ")?.split_once(" ...")?;
        (!result.trim_start().starts_with("ok")).then_some(name)
    })
}

/// The start of each failed scenario's output, which has its panic. A log that has no such output is
/// that of a check or of a guest that was stopped, and its end is given.
pub fn excerpt(log: &str) -> String {
    let mut lines: Vec<&str> = log
        .split("\n---- ")
        .skip(1)
        .flat_map(|output| output.lines().take_while(|line| *line != "failures:").take(MAX_LINES))
        .collect();
    if lines.is_empty() {
        // A guest that was stopped is followed by its console, which alone can fill one share.
        lines = log.lines().collect();
        lines.drain(..lines.len().saturating_sub(2 * MAX_LINES));
    }
    let shortened = lines.iter().map(|line| format!("{line:.MAX_LINE_CHARACTERS$}"));
    shortened.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::{MAX_LINES, excerpt, scenarios};

    #[test]
    fn a_long_failure_does_not_hide_its_own_panic_or_the_next() {
        let log = format!(
            "test a ... FAILED <1.0s>\ntest b ... ok <2.0s>\ntest c ... FAILED <3.0s>\n\nfailures:\n\n\
             ---- a stdout ----\nfirst panic\n{}\n---- c stdout ----\nsecond panic\n\nfailures:\n    a\n    c\n\n\
             test result: FAILED. 1 passed; 2 failed\n",
            "noise\n".repeat(1000)
        );
        assert_eq!(Vec::from_iter(scenarios(&log)), ["a", "c"]);
        let excerpt = excerpt(&log);
        assert!(excerpt.contains("first panic") && excerpt.contains("second panic"), "{excerpt}");
        assert!(excerpt.lines().count() < 2 * MAX_LINES);
    }

    #[test]
    fn a_guest_that_was_stopped_names_the_scenario_that_hung() {
        let log = "test a ... ok <1.0s>\ntest b ... \nthe guest was still running after 9 s";
        assert_eq!(Vec::from_iter(scenarios(log)), ["b"]);
        assert_eq!(excerpt(log), log);
    }
}
