//! Puts the header above the lines of a trace, and a date wherever the day changes.

use mountscope_model::event::Time;

use super::line::{Layout, Line};
use crate::cli::describe;

pub struct Headings {
    /// It is taken with the first line, so that an empty trace prints nothing.
    header: Option<String>,
    /// The day of the previous line, or today. It is `None` if the trace is only of the present.
    day: Option<String>,
}

impl Headings {
    pub fn new(layout: Layout) -> Self {
        Self {
            header: Some(Line::header().render(layout)),
            day: layout.is_of_the_past.then(|| day_of(Time::now())),
        }
    }

    /// What is to be printed before a line of this time.
    pub fn before(&mut self, time: Time) -> String {
        let mut text = self.header.take().unwrap_or_default();
        // A line has only the time of day, which could be taken for today's.
        if let Some(day) = self.day.as_mut().filter(|day| **day != day_of(time)) {
            *day = day_of(time);
            text += &format!("On {day}:\n");
        }
        text
    }
}

fn day_of(time: Time) -> String {
    describe::date(time).get(..10).unwrap_or_default().to_owned()
}
